"""The report's tables and figures, one file for each section."""

from dpbench.report.exhibits import bitfit, bsr, lmo, ours

SECTIONS = {
    "DP-BiTFiT": bitfit.EXHIBITS,
    "LMO-DP": lmo.EXHIBITS,
    "Correlated noise": bsr.EXHIBITS,
    "dpbench": ours.EXHIBITS,
}
