"""The kinds of factorization and the sizes that each is computed for. It imports nothing slow."""

from dpbench.errors import UsageError, require_choice, require_count

KINDS = ("identity", "workload", "sqrt", "bsr", "aof", "toeplitz", "bisr", "blt")
BANDED = ("identity", "bsr", "aof", "toeplitz")  # C itself has few bands
SIZED_BY_BANDS = ("bsr", "aof", "toeplitz", "bisr")
SCHEDULES = ("constant", "linear")
SOLVERS = ("lbfgs", "scs")

MOST_STEPS = 10**7
MOST_OPTIMISED_STEPS, MOST_TOEPLITZ_BANDS = 10**6, 2**14
MOST_SCHEDULED_STEPS = 2**12  # a schedule's error takes a steps × steps matrix
MOST_SCS_STEPS = 1000
MOST_MATRIX_STEPS = 2**14
MOST_AOF_ENTRIES, LEAST_BLOCK = 2**22, 32
BLT_BUFFERS, MOST_BLT_BUFFERS = 4, 16


def most_aof_bands(steps: int) -> int:
    return MOST_AOF_ENTRIES // steps


def takes_schedule(kind: str, steps: int) -> bool:
    return kind == "aof" or steps <= MOST_SCHEDULED_STEPS


def check_size(kind: str, steps: int, bands: int, scheduled: bool = False, solver: str = "lbfgs") -> None:
    require_choice("factorization", kind, KINDS)
    require_choice("solver", solver, SOLVERS)
    require_count("steps", steps, MOST_STEPS)
    if solver == "scs" and kind != "aof":
        raise UsageError(f"solver=scs is for aof, not {kind}; drop it")
    limits = {
        "the SCS solver": (solver == "scs", MOST_SCS_STEPS, "use solver=lbfgs"),
        "a learning-rate schedule": (
            scheduled and not takes_schedule(kind, steps),
            MOST_SCHEDULED_STEPS,
            "use a constant rate, or aof",
        ),
        "aof": (kind == "aof", MOST_AOF_ENTRIES // LEAST_BLOCK, "use toeplitz"),
        f"{kind}'s optimiser": (kind in ("toeplitz", "blt"), MOST_OPTIMISED_STEPS, "use bsr or bisr"),
    }
    for what, (applies, most, remedy) in limits.items():
        if applies and steps > most:
            raise UsageError(f"{what} takes at most {most:,} steps, not {steps:,}; {remedy}")
    if kind == "toeplitz" and min(bands, steps) > MOST_TOEPLITZ_BANDS:
        raise UsageError(f"toeplitz takes at most {MOST_TOEPLITZ_BANDS:,} bands; lower them, or use bsr")
    if kind == "aof" and min(bands, steps) > most_aof_bands(steps):
        raise UsageError(
            f"aof takes at most {most_aof_bands(steps)} bands at {steps:,} steps; lower them, or use toeplitz"
        )
