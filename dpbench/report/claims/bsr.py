"""BSR (Kalinin and Lampert; arXiv 2405.13763), and its successors' claims about it."""

from itertools import pairwise

from pandas import DataFrame

from dpbench.report.runs import analysis, exponent, scores, where
from dpbench.report.verdicts import Claim, Finding, lead, near, span, together

NOTEBOOK_SENSITIVITIES = (3.316625, 5.966541, 10.614968)
NOTEBOOK = {"Gaussian": 34.14, "BSR": 39.60, "BISR": 48.61}
DAY_S = 86400


def by_kind(rows: DataFrame) -> DataFrame:
    """A column of errors for each kind."""
    keys = [name for name in rows if name not in ("kind", "error")]
    return rows.pivot(index=keys, columns="kind", values="error").reset_index() if len(rows) else rows


def _root(runs: DataFrame) -> Finding | None:
    if (rows := analysis(runs, "bsr", "root")).empty:
        return None
    ours = (
        f"off by at most {rows['residual'].max():.0e}, in {span(rows['setup_s'], 3)} s at {rows['steps'].max():,} steps"
    )
    return Finding(ours, bool(rows["residual"].max() <= 1e-9 and rows["setup_s"].max() <= 5))


def _sensitivity(runs: DataFrame) -> Finding | None:
    if (rows := analysis(runs, "bsr", "sensitivities")).empty:
        return None
    gap = (rows["formula"] / rows["brute_force"] - 1).abs().max()
    return Finding(
        f"off by at most {gap:.0e} in {len(rows)} cases of {rows['patterns'].sum():,} patterns", bool(gap <= 1e-9)
    )


def _optimal_once(runs: DataFrame) -> Finding | None:
    if (rows := by_kind(analysis(runs, "bsr", "growth"))).empty:
        return None
    ratios, plain = rows["sqrt"] / rows["lower_bound"], where(rows, decay=1)
    powers = [exponent(plain["steps"], plain[kind]) for kind in ("sqrt", "identity", "workload")]
    ours = f"{span(ratios)}× the lower bound up to {rows['steps'].max():,} steps; without decay its error grows with"
    ours += " exponent {:.2f}, and the baselines' with {:.2f} and {:.2f}".format(*powers)
    growth = ratios.groupby(rows["decay"]).agg(lambda each: each.iloc[-1] / each.iloc[0])
    return Finding(ours, bool(growth.max() <= 1.05))


def _repeated(runs: DataFrame) -> DataFrame:
    rows = by_kind(analysis(runs, "bsr", "errors"))
    rows = rows[rows["separation"] < rows["steps"]] if len(rows) else rows
    return rows.assign(baseline=rows[["identity", "workload"]].min(axis=1)) if len(rows) else rows


def _near_bound(runs: DataFrame) -> Finding | None:
    if (rows := _repeated(runs)).empty:
        return None
    below, above = rows["baseline"] / rows["bsr"], rows["bsr"] / rows["lower_bound"]
    ours = f"{span(below, 1)}× below the better baseline, and {span(above)}× the lower bound"
    return Finding(ours, bool(below.min() > 1 and above.max() <= 2))


def _near_aof(runs: DataFrame) -> Finding | None:
    if (rows := _repeated(runs)).empty:
        return None
    below, above = rows["baseline"] / rows["bsr"], rows["bsr"] / rows["aof"]
    ours = f"{span(above)}× AOF's error, and {span(below, 1)}× below the better baseline's"
    return Finding(ours, bool(above.max() <= 1.25 and below.min() >= 2))


def _aof_time(runs: DataFrame) -> Finding | None:
    solved = where(runs, job="factorize", noise="AOF", engine="dpbench").sort_values("steps")
    best, own = where(solved[solved["steps"] >= 700], method="lbfgs", bands=100), where(solved, method="scs")
    if best.empty:
        return None
    ours = f"{best['setup_s'].iloc[0]:.2g} s at {best['steps'].iloc[0]:.0f} steps and 100 bands by L-BFGS"
    if own["steps"].nunique() > 1:
        ours += (
            f"; the paper's solver, SCS, takes {own['setup_s'].iloc[-1]:.2g} s at {own['steps'].iloc[-1]:.0f} steps,"
        )
        ours += f" growing with exponent {exponent(own['steps'], own['setup_s']):.1f}"
    return Finding(ours, bool(best["setup_s"].iloc[0] >= DAY_S / 10))


def _on_cifar(runs: DataFrame) -> DataFrame:
    return where(runs, job="train", task="cifar10", model="convnet", method="DP full")


def _accuracy_on_a_par(runs: DataFrame) -> Finding | None:
    return lead(where(scores(_on_cifar(runs)), amplified=False), "noise", "BSR", "AOF", -2)


def _notebook(runs: DataFrame) -> Finding | None:
    found = None
    if len(rows := analysis(runs, "bsr", "notebook")):
        ours = "sensitivities " + ", ".join(f"{each:.6f}" for each in rows["sensitivity"])
        found = Finding(ours, near(rows["sensitivity"], NOTEBOOK_SENSITIVITIES, 1e-6))
    table = scores(where(_on_cifar(runs), amplified=False, batch=512, examples=40000, epochs=10, budget=9))
    steps = pairwise(NOTEBOOK)
    return together(found, *(lead(table, "noise", new, old, NOTEBOOK[new] - NOTEBOOK[old] - 3) for old, new in steps))


def _sixteen_bands(runs: DataFrame) -> Finding | None:
    if (rows := by_kind(analysis(runs, "bsr", "sixteen_bands"))).empty:
        return None
    bsr, toeplitz = (100 * (rows[kind] / rows["aof"] - 1) for kind in ("bsr", "normalised"))
    ours = f"BSR is {bsr.iloc[0]:.0f}% above AOF at {rows['steps'].min()} steps and {bsr.iloc[-1]:.0f}% at"
    ours += (
        f" {rows['steps'].max():,}; normalised Toeplitz is {toeplitz.iloc[0]:.2f}% and {toeplitz.iloc[-1]:.2f}% above"
    )
    limits = rows["steps"].map(lambda steps: 0.25 if steps >= 16384 else 2)
    return Finding(ours, bool(bsr.iloc[0] < bsr.iloc[-1] <= 1.2 * 25 and (toeplitz <= 1.2 * limits).all()))


def _bisr_leads(runs: DataFrame) -> Finding | None:
    table = scores(where(_on_cifar(runs), epochs=10, budget=9))
    table = amplified if len(amplified := where(table, amplified=True)) > 1 else table
    return together(*(lead(table, "noise", "BISR", other, 2) for other in ("Gaussian", "BSR")))


ANALYSES = {"job": ["bsr"], "steps": [2000]}
ON_CIFAR = {"job": ["train"], "task": ["cifar10"], "model": ["convnet"], "epochs": [10]}
CLAIMS = [
    Claim(
        "bsr-1",
        "The root squares to the workload, and takes seconds at most for 10,000 steps.",
        "Theorem 1, and the reviews",
        "to 10⁻⁹, in 5 s",
        _root,
        "factorizations",
        "minutes",
        ANALYSES,
    ),
    Claim(
        "bsr-2",
        "The sensitivity's formula is the worst case over all participation patterns.",
        "Theorem 2",
        "equal to brute force, to 10⁻⁹",
        _sensitivity,
        "factorizations",
        "minutes",
        ANALYSES,
    ),
    Claim(
        "bsr-3",
        "With one participation, the root is asymptotically optimal. Its rates are unconfirmed, and no target.",
        "the reviews",
        "its ratio to the lower bound grows by at most 5% over a hundredfold in steps",
        _optimal_once,
        "factorizations",
        "minutes",
        ANALYSES,
    ),
    Claim(
        "bsr-4",
        "With several participations, BSR beats both baselines and nearly meets the lower bound.",
        "the reviews",
        "below both, and within 2× of the bound",
        _near_bound,
        "factorizations",
        "minutes",
        ANALYSES,
    ),
    Claim(
        "bsr-5",
        "BSR's error is close to AOF's and far below the baselines', up to 2,000 steps.",
        "Fig. 1, as the reviews describe it",
        "within 25% of AOF's, and at most half of either baseline's",
        _near_aof,
        "factorizations",
        "minutes",
        ANALYSES,
    ),
    Claim(
        "bsr-6",
        "AOF takes days at about 700 steps.",
        "the reviews",
        "today's best solver needs a tenth of a day; the paper's own is shown, and not judged",
        _aof_time,
        "factorizations",
        "minutes",
        {"job": ["factorize"]},
    ),
    Claim(
        "bsr-7",
        "On CIFAR-10, BSR's accuracy is on a par with AOF's. The figures were not available.",
        "Fig. 2, as the reviews describe it",
        "at most 2 points below, in fixed order",
        _accuracy_on_a_par,
        "cifar",
        "one GPU, and CIFAR-10",
        ON_CIFAR | {"noise": ("BSR", "AOF"), "amplified": [False], "batch": [500], "seed": (0, 1, 2, 3, 4)},
    ),
    Claim(
        "bsr-8",
        "DP-SGD, BSR and BISR reach 34.14, 39.60 and 48.61, at sensitivities of 3.316625, 5.966541 and 10.614968.",
        "the authors' notebook",
        "sensitivities to six digits, and each gain at most 3 points short; the levels are on another test set",
        _notebook,
        "cifar factorizations",
        "one GPU, and CIFAR-10",
        ON_CIFAR | {"noise": list(NOTEBOOK), "batch": [512]},
        borrows="bsr",
    ),
    Claim(
        "bsr-9",
        "With 16 bands, BSR is up to 25% above the best banded error, and Toeplitz 2%, or 0.25% in long runs.",
        "McKenna, arXiv 2405.15913, Fig. 1a",
        "BSR's gap grows, and none is over 1.2 times its figure",
        _sixteen_bands,
        "factorizations",
        "minutes",
        ANALYSES,
    ),
    Claim(
        "bsr-10",
        "CIFAR-10 at ε = 9, amplified: DP-SGD 44.6, BSR 49.8, BISR 61.8. Not amplified: DP-SGD 39.0, BISR 56.2.",
        "the BISR paper, arXiv 2505.12128, from a summary",
        "BISR leads both by 2 points after 10 epochs, by our own recipe and with each one's best bands",
        _bisr_leads,
        "cifar",
        "one GPU, and CIFAR-10",
        ON_CIFAR | {"noise": ("Gaussian", "BSR", "BISR"), "amplified": [True], "examples": [50000]},
    ),
]
