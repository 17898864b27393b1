"""Every claim, with its verdict."""

from pandas import DataFrame

from dpbench.report.claims import CLAIMS
from dpbench.report.verdicts import NOT_RUN, judge

PAPERS = {"bitfit": "arXiv 2210.00036", "lmo": "arXiv 2405.18776", "bsr": "arXiv 2405.13763"}


def ledger(runs: DataFrame) -> DataFrame:
    """A claim's first row is its verdict; the rest are from other hardware."""
    rows = []
    for claim in CLAIMS:
        for place, (verdict, ours, hardware, scale) in enumerate(judge(claim, runs)):
            settled = scale == "the paper's" and verdict != NOT_RUN
            command = f"dpbench reproduce {claim.experiment} scale=paper"
            source = claim.source if "arXiv 2" in claim.source else f"{PAPERS[claim.id.split('-')[0]]}, {claim.source}"
            about = {
                "Published": f"{claim.published} ({source})",
                "Holds if": claim.test,
                "The paper's scale needs": "" if settled else f"{claim.needs}: {command}",
            }
            found = {"Verdict": verdict, "Ours": ours, "Scale": scale, "Hardware": hardware}
            rows.append({"Claim": claim.id} | (dict.fromkeys(about, "") if place else about) | found)
    order = ["Claim", "Verdict", "Published", "Ours", "Holds if", "Scale", "Hardware", "The paper's scale needs"]
    return DataFrame(rows, columns=order)
