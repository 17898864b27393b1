"""Checks the settings, and fills in what was left open from the job, the task's recipe and the model's."""

import io
import math
import re
from copy import deepcopy
from dataclasses import asdict

from dpbench.errors import UsageError, require_choice, require_count, require_positive
from dpbench.jobs.noise_defaults import (
    fill_budget,
    resolve_audit,
    resolve_bsr,
    resolve_factorize,
    resolve_lmo,
    resolve_noise,
)
from dpbench.privacy.factorizations.kinds import KINDS, MOST_STEPS, SCHEDULES
from dpbench.privacy.lmo.published import check_released
from dpbench.privacy.planning import NOISES, check_budget
from dpbench.settings import Recipe, Settings, TuningSettings

TUNINGS = ("full", "bitfit", "bitfit-add", "lora", "adapter", "compacter", "last-layer")
DEFAULT_EPSILON = 8.0
SPEED_BATCH_SIZE, SPEED_SEQ_LEN = 8, 64
MOST_BATCH_SIZE, MOST_SEQ_LEN, MOST_IMAGE_SIZE, MOST_RANK = 2**24, 2**17, 4096, 4096


def _first[T](*values: T | None) -> T | None:
    return next((value for value in values if value is not None), None)


def resolve(given: Settings) -> Settings:
    _check_choices(given)
    _check_numbers(given)
    _check_tuning(given.tuning)
    _check_data(given)
    _check_sharding(given)
    settings = deepcopy(given)
    if settings.job == "factorize":
        return resolve_factorize(settings)
    if settings.engine != "dpbench":
        _fit_to_peer(settings)
    if settings.job == "lmo":
        return resolve_lmo(settings)
    if settings.job == "bsr":
        return resolve_bsr(settings)
    if settings.job == "audit":
        resolve_audit(settings)
    model, task, privacy, optimizer = settings.model, settings.task, settings.privacy, settings.optimizer
    training, private = settings.job == "train", settings.clipping.method != "none"
    recipe = Recipe(**asdict(task.recipe) | {k: v for k, v in asdict(model.recipe).items() if v is not None})
    model.recipe = task.recipe = Recipe()

    model.pretrained = _first(model.pretrained, training and model.library != "dpbench")
    model.batch_norm = _first(model.batch_norm, "group" if training and not model.pretrained else "frozen")
    model.dropout = _first(model.dropout, recipe.dropout if training and private else None, True)
    usual_batch_size = None if task.path else recipe.batch_size
    settings.batch_size = _first(settings.batch_size, usual_batch_size if training else SPEED_BATCH_SIZE)
    settings.image_size = _first(settings.image_size, model.image_size)
    settings.clipping.function = _first(settings.clipping.function, recipe.function, "abadi")
    privacy.max_norm = _first(privacy.max_norm, recipe.max_norm, 1.0)
    optimizer.schedule = _first(optimizer.schedule, recipe.schedule, "constant")
    # AdamW's corrections for its first steps scale each draw differently, so correlated noise would not cancel.
    shaped = training and settings.noise.kind in KINDS
    optimizer.name = _first(optimizer.name, "sgd" if shaped else "adamw")
    optimizer.match_adamw = _first(optimizer.match_adamw, shaped and optimizer.name == "sgd" and not optimizer.lr)
    if optimizer.match_adamw and not (shaped and optimizer.name == "sgd"):
        raise UsageError(
            "optimizer.match_adamw is for training by SGD with a factorization, such as noise=bsr; drop it"
        )
    rates = recipe.lr if private else recipe.nonprivate_lr
    optimizer.lr = _first(optimizer.lr, _learning_rate(rates, settings.tuning.kinds))
    if settings.tuning.full_share:
        optimizer.full_lr = _first(optimizer.full_lr, _learning_rate(rates, ["full"]))
    if training:
        privacy.delta = _first(privacy.delta, recipe.delta)
        settings.epochs = None if settings.steps else _first(settings.epochs, recipe.epochs)
        fill_budget(settings, DEFAULT_EPSILON)
    return resolve_noise(settings)


def _fit_to_peer(settings: Settings) -> None:
    engine, clipping = f"engine={settings.engine}", settings.clipping
    if settings.engine == "jax-privacy":
        raise UsageError(f"{engine} only runs job=factorize; drop engine for this run")
    if settings.job != "speed" or settings.batch_size == "max":
        raise UsageError(f"{engine} only runs job=speed at a given batch_size; drop engine for this run")
    if settings.task.augmentations:
        raise UsageError(f"{engine} is set up without augmentation; drop task.augmentations")
    if settings.engine == "torch":
        clipping.method = settings.noise.kind = "none"
    elif settings.noise.kind not in ("gaussian", "none"):
        raise UsageError(f"{engine} has no LMO or correlated noise; use noise=gaussian")
    elif clipping.method == "none" or clipping.per_layer or clipping.function == "automatic":
        raise UsageError(f"{engine} is set up for one Abadi clipping over all layers; use engine=torch for no privacy")
    clipping.function = "abadi"


def _learning_rate(rates: dict[str, float] | None, kinds: list[str]) -> float:
    """The lowest that the recipe gives any of the tunings. Those that it does not list take LoRA's."""
    rates = rates or {"full": 1e-5, "lora": 1e-4}
    return min(rates.get(kind.removesuffix("-add"), rates.get("lora", rates["full"])) for kind in kinds)


def _check_choices(settings: Settings) -> None:
    choices: dict[str, tuple[str | None, tuple[str, ...]]] = {
        "engine": (settings.engine, ("dpbench", "torch", "opacus", "opacus-ghost", "fastdp", "jax-privacy")),
        "precision": (settings.precision, ("fp32", "bf16")),
        "device": (re.sub(r"^cuda:\d+$", "cuda", settings.device), ("auto", "cpu", "cuda")),
        "noise": (settings.noise.kind, NOISES),
        "clipping": (settings.clipping.method, ("auto", "bookkeeping", "ghost", "materialize", "none")),
        "clipping.function": (settings.clipping.function, ("abadi", "automatic")),
        "optimizer.name": (settings.optimizer.name, ("adamw", "sgd")),
        "optimizer.schedule": (settings.optimizer.schedule, SCHEDULES),
        "model.batch_norm": (settings.model.batch_norm, ("frozen", "group")),
        "model.library": (settings.model.library, ("transformers", "torchvision", "dpbench")),
        "task.kind": (settings.task.kind, ("synthetic", "sentences", "generation", "images")),
    }
    for name, (value, allowed) in choices.items():
        if value is not None:
            require_choice(name, value, allowed)
    if settings.clipping.method == "none" and settings.noise.kind != "none":
        raise UsageError("noise without clipping protects nothing; add noise=none, or choose a clipping")
    if settings.model.pretrained and settings.model.library == "dpbench":
        raise UsageError(f"model={settings.model.name} has no pretrained weights; drop model.pretrained")
    if settings.job == "train" and settings.task.kind == "synthetic":
        raise UsageError("job=train needs data; try task=digits, which needs no download")
    if settings.job == "train" and settings.batch_size == "max":
        raise UsageError("batch_size=max is for job=speed; a training batch of any size runs in bounded memory")
    if settings.steps is not None and settings.epochs is not None:
        raise UsageError("steps and epochs are both set; give one of them")
    if settings.job == "speed" and settings.epochs is not None:
        raise UsageError("job=speed has no epochs; set steps, or add job=train")


def _check_numbers(settings: Settings) -> None:
    privacy, optimizer = settings.privacy, settings.optimizer
    counts = {
        "batch_size": (None if settings.batch_size == "max" else settings.batch_size, MOST_BATCH_SIZE),
        "seq_len": (settings.seq_len, MOST_SEQ_LEN),
        "image_size": (settings.image_size, MOST_IMAGE_SIZE),
        "steps": (settings.steps, MOST_STEPS),
        "eval_every": (settings.eval_every, math.inf),
        "checkpoint_every": (settings.checkpoint_every, math.inf),
        "micro_batch_tokens": (settings.micro_batch_tokens or None, math.inf),
        "task.train_examples": (settings.task.train_examples, math.inf),
        "task.eval_examples": (settings.task.eval_examples, math.inf),
        "task.augmentations": (settings.task.augmentations or None, 1024),
        "tuning.rank": (settings.tuning.rank, MOST_RANK),
    }
    for name, (count, most) in counts.items():
        if count is not None:
            require_count(name, count, most)
    amounts = {
        "epochs": settings.epochs,
        "memory_limit_gib": settings.memory_limit_gib,
        "privacy.max_norm": privacy.max_norm,
        "optimizer.lr": optimizer.lr,
        "optimizer.full_lr": optimizer.full_lr,
        "optimizer.weight_decay": optimizer.weight_decay or None,
    }
    for name, amount in amounts.items():
        if amount is not None:
            require_positive(name, amount)
    if not 0 <= optimizer.momentum < 1:
        raise UsageError(f"optimizer.momentum must lie in [0, 1), not {optimizer.momentum:g}; try 0.9")
    if not 0 <= settings.seed < 2**32:
        raise UsageError(f"seed must lie between 0 and {2**32 - 1}, not {settings.seed}")
    check_budget(privacy.epsilon, privacy.delta, privacy.noise_multiplier)
    has_budget = privacy.epsilon is not None or privacy.noise_multiplier is not None
    check_released(settings.noise.kind, settings.noise.released, settings.noise.reading, has_budget)
    if privacy.epsilon is not None and privacy.noise_multiplier is not None:
        raise UsageError(
            "privacy.epsilon and privacy.noise_multiplier are both set; give one, and the other is computed"
        )


def _check_data(settings: Settings) -> None:
    task = settings.task
    built_in = (task.public or task.folder) and not (task.eval_path or task.holdout)
    if not (task.path or built_in) or (task.path and task.kind == "synthetic"):
        raise UsageError("your own data takes task=text, generation or images, and task.path; give both")
    if task.holdout is not None and (task.eval_path or not 0 < task.holdout < 1):
        raise UsageError("task.holdout is a share between 0 and 1, in place of task.eval_path; try 0.1")
    if task.attributes and (task.path or task.kind != "images"):
        raise UsageError("task.attributes is for images under data_dir, as in task=celeba; drop it")
    joins_prompts = task.path and task.kind == "generation"
    if not joins_prompts and len(task.columns) > (max_count := 1 if task.kind == "images" else 2):
        raise UsageError(
            f"task.columns has {len(task.columns)} entries, and task={task.name} takes at most {max_count}; "
            "merge further inputs into one column, and give the label as task.label"
        )
    if task.labels and (not task.path or task.kind == "generation"):
        raise UsageError("task.labels is for task=text or task=images with task.path; drop it")
    if task.label and joins_prompts:
        raise UsageError("task=generation has no task.label; give the completion as the last of task.columns")
    try:
        io.TextIOWrapper(io.BytesIO(), task.encoding or "utf-8")
    except LookupError:
        raise UsageError(f"task.encoding={task.encoding} is not a text encoding; try cp1252 or utf-16") from None
    if settings.job == "speed" and settings.sensitive:
        raise UsageError(
            "job=speed records statistics of your data without noise; allow it with privacy.statistics=true"
        )


def _check_sharding(settings: Settings) -> None:
    if settings.shard and (
        settings.job != "train" or settings.tuning.full_share or settings.clipping.method == "ghost"
    ):
        raise UsageError("shard=true is for job=train on a base that stays frozen, in one backward pass; drop it")


def _check_tuning(tuning: TuningSettings) -> None:
    if not tuning.kinds or not tuning.biases:
        raise UsageError("tuning.kinds and tuning.biases each need at least one entry")
    for kind in tuning.kinds:
        require_choice("tuning", kind, TUNINGS)
    for group in tuning.biases:
        require_choice("kind of bias", group, TuningSettings().biases)
    if tuning.random_control and not {"bitfit", "bitfit-add"} & set(tuning.kinds):
        raise UsageError("tuning.random_control draws biases; add tuning=bitfit")
    if {"adapter", "compacter"} <= set(tuning.kinds):
        raise UsageError("adapter and compacter go in the same place; choose one of them")
    if not 0 <= tuning.full_share < 1:
        raise UsageError(f"tuning.full_share must lie in [0, 1), not {tuning.full_share:g}; try 0.33")
    try:
        re.compile(tuning.targets or "")
    except re.error as error:
        raise UsageError(f"tuning.targets is not a regular expression ({error}); try 'query|value'") from error
