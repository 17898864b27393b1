"""Checks and fills in the `noise` settings, and those of the jobs that study the noise without a model."""

from dpbench.errors import UsageError, require_count
from dpbench.privacy.accounting import ROUNDING
from dpbench.privacy.factorizations.kinds import KINDS, SIZED_BY_BANDS, check_size
from dpbench.privacy.lmo import published
from dpbench.privacy.planning import check_noise, count_steps
from dpbench.privacy.samplers import check_sampler
from dpbench.settings import Settings

FACTORIZE_STEPS, FACTORIZE_SEPARATION, SPEED_BANDS = 1000, 100, 16
BSR_STEPS = 40, 2000, 8000  # the least, the paper's and the most
LMO_EXAMPLES, LMO_BATCH_SIZE, LMO_STEPS = 67349, 2048, 192  # the paper's run on SST-2
AUDIT_STEPS, AUDIT_BATCHES, AUDIT_BANDS, AUDIT_EPSILON, AUDIT_DELTA = 8, 4, 2, 1.0, 1e-5
MOST_AUDIT_STEPS, MOST_WIDTH, MOST_TRIALS, MAX_PROBES = 512, 1024, 2**32, 1024
LMO_WIDTH = 32  # this noise gives away more as a gradient spreads, where Gaussian noise feels its length alone


def resolve_factorize(settings: Settings) -> Settings:
    noise = settings.noise
    if settings.engine not in ("dpbench", "jax-privacy") or noise.kind in ("none", "lmo") or settings.epochs:
        raise UsageError("job=factorize takes steps, a noise such as bsr, and engine=dpbench or jax-privacy")
    noise.kind = "identity" if noise.kind == "gaussian" else noise.kind
    settings.steps = settings.steps or FACTORIZE_STEPS
    settings.optimizer.schedule = settings.optimizer.schedule or "constant"
    for name in ("bands", "buffers", "separation", "participations"):
        if (count := getattr(noise, name)) is not None:
            require_count(f"noise.{name}", count)
    if not (noise.separation or noise.bands or noise.participations):
        noise.separation = FACTORIZE_SEPARATION
    bands = noise.bands or noise.separation or 1
    check_size(noise.kind, settings.steps, bands, settings.optimizer.schedule != "constant", noise.solver)
    return settings


def resolve_bsr(settings: Settings) -> Settings:
    settings.steps = settings.steps or BSR_STEPS[1]
    if settings.epochs or not BSR_STEPS[0] <= settings.steps <= BSR_STEPS[2]:
        raise UsageError(f"job=bsr takes steps from {BSR_STEPS[0]} to {BSR_STEPS[2]}; job=factorize takes any")
    return settings


def resolve_lmo(settings: Settings) -> Settings:
    task, privacy = settings.task, settings.privacy
    task.train_examples, privacy.delta = task.train_examples or LMO_EXAMPLES, privacy.delta or published.DELTA
    settings.batch_size = settings.batch_size or LMO_BATCH_SIZE
    steps = settings.steps or (None if settings.epochs else LMO_STEPS)
    settings.steps = count_steps(task.train_examples, settings.batch_size, steps, settings.epochs)
    if not ROUNDING * settings.steps <= privacy.delta <= 1e-3:
        raise UsageError(
            f"job=lmo is tight for a privacy.delta from {ROUNDING:g} × steps to 0.001; choose one of those"
        )
    if privacy.noise_multiplier is not None or not 0.01 <= (privacy.epsilon or 1) <= 100:
        raise UsageError("job=lmo searches for a privacy.epsilon from 0.01 to 100, and takes no noise_multiplier")
    return settings


def resolve_audit(settings: Settings) -> Settings:
    audit, privacy = settings.audit, settings.privacy
    if settings.epochs or settings.batch_size:
        raise UsageError("job=audit makes its own data; give steps, and audit.batches for the batches of an epoch")
    settings.steps = settings.steps or AUDIT_STEPS
    audit.batches = min(AUDIT_BATCHES, settings.steps) if audit.batches is None else audit.batches
    audit.width = (LMO_WIDTH if settings.noise.kind == "lmo" else 2) if audit.width is None else audit.width
    require_count("steps of an audit", settings.steps, MOST_AUDIT_STEPS)
    require_count("audit.batches", audit.batches, MOST_AUDIT_STEPS)
    require_count("audit.width", audit.width, MOST_WIDTH)
    if audit.trials is not None:
        require_count("audit.trials", audit.trials, MOST_TRIALS)
    if audit.probes:
        require_count("audit.probes", audit.probes, MAX_PROBES)
    if audit.width % 2 or not 0.5 <= audit.confidence < 1:
        raise UsageError("audit.width must be even, and audit.confidence must lie in [0.5, 1)")
    if settings.noise.kind in SIZED_BY_BANDS:  # left to choose, so short a run would take one band: no correlation
        settings.noise.bands = settings.noise.bands or min(AUDIT_BANDS, audit.batches)
    fill_budget(settings, AUDIT_EPSILON)
    privacy.delta = privacy.delta or AUDIT_DELTA
    return settings


def fill_budget(settings: Settings, epsilon: float) -> None:
    privacy = settings.privacy
    if settings.noise.kind == "none":
        privacy.epsilon = privacy.noise_multiplier = None
    elif privacy.noise_multiplier is None and settings.noise.released is None:
        privacy.epsilon = privacy.epsilon or epsilon


def resolve_noise(settings: Settings) -> Settings:
    noise, optimizer = settings.noise, settings.optimizer
    if noise.separation is not None or noise.participations is not None or noise.solver != "lbfgs":
        raise UsageError("noise.separation, participations and solver are for job=factorize; a run's sampler sets them")
    check_noise(noise.kind, noise.bands, noise.buffers, noise.regenerate)
    if noise.sampler is not None:
        check_sampler(noise.sampler, noise.kind if noise.kind in KINDS else "identity")
    if settings.job == "speed" and noise.kind in SIZED_BY_BANDS:
        noise.bands = noise.bands or SPEED_BANDS
    if noise.kind in KINDS:
        assert optimizer.lr
        noise.momentum = optimizer.momentum if noise.momentum is None else noise.momentum
        through_momentum = optimizer.name == "sgd" and not optimizer.match_adamw
        shrink = optimizer.lr * optimizer.weight_decay / (1 - optimizer.momentum * through_momentum)
        noise.decay = 1 - shrink if noise.decay is None else noise.decay
    return settings
