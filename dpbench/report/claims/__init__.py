"""The papers' claims, one file for each paper. A claim's tolerance is part of its definition."""

from dpbench.report.claims import bitfit, bsr, lmo

CLAIMS = [*bitfit.CLAIMS, *lmo.CLAIMS, *bsr.CLAIMS]
