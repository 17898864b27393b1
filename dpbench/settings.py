"""Every setting of a run, as plain typed data. `conf/` fills it in; docs/settings.md describes it."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Recipe:
    """Training defaults. A model's recipe overrides its task's; learning rates are listed by tuning."""

    batch_size: int | None = None
    epochs: float | None = None
    delta: float | None = None
    max_norm: float | None = None
    function: str | None = None
    schedule: str | None = None
    dropout: bool | None = None  # of private training
    lr: dict[str, float] | None = None
    nonprivate_lr: dict[str, float] | None = None


@dataclass
class ModelSettings:
    name: str = ""
    library: str = "transformers"  # or "torchvision", or "dpbench"
    source: str | None = None  # a hub id or a folder
    shape: dict[str, Any] = field(default_factory=dict)  # of a built-in model; otherwise read from `source`
    pretrained: bool | None = None
    batch_norm: str | None = None
    dropout: bool | None = None
    image_size: int | None = None
    recipe: Recipe = field(default_factory=Recipe)


@dataclass
class TaskSettings:
    name: str = ""
    kind: str = "synthetic"
    public: bool = False
    path: str | None = None  # of the user's own data
    eval_path: str | None = None
    holdout: float | None = None
    quotes: bool = True
    multiline_cells: bool = False  # accept quoted cells whose lines look like rows
    header: bool = True  # without a header row, the columns are named 1, 2, ...
    encoding: str | None = None  # of text files; UTF-8 by default
    folder: str = ""  # under data_dir
    hub: dict[str, str] = field(default_factory=dict)  # arguments of datasets.load_dataset
    eval_split: str = "validation"
    columns: list[str] = field(default_factory=list)
    label: str = ""
    labels: list[str] = field(default_factory=list)  # the public label set of the user's own data, in class order
    attributes: list[str] = field(default_factory=list)  # columns of true or false, in place of one label
    classes: int = 2
    template: str = ""
    label_words: list[str] = field(default_factory=list)
    head: bool | None = None
    seq_len: int | None = None
    augmentations: int = 0
    train_examples: int | None = None
    eval_examples: int | None = None
    recipe: Recipe = field(default_factory=Recipe)


@dataclass
class TuningSettings:
    kinds: list[str] = field(default_factory=lambda: ["full"])
    biases: list[str] = field(default_factory=lambda: ["attention", "mlp", "norm", "other"])
    random_control: bool = False  # train as many biases as those, drawn at random
    rank: int = 16
    targets: str | None = None
    full_share: float = 0.0


@dataclass
class ClippingSettings:
    method: str = "auto"
    function: str | None = None
    per_layer: bool = False


@dataclass
class NoiseSettings:
    kind: str = "gaussian"
    sampler: str | None = None
    bands: int | None = None
    buffers: int | None = None
    regenerate: bool = False
    momentum: float | None = None
    decay: float | None = None
    released: float | None = None  # the label of a set of LMO-DP's parameters
    reading: str = "mean"  # of that set's λ
    # For job=factorize; in training, the sampler decides how an example takes part.
    separation: int | None = None
    participations: int | None = None
    solver: str = "lbfgs"
    time_limit_s: float = 60.0


@dataclass
class PrivacySettings:
    epsilon: float | None = None
    delta: float | None = None
    max_norm: float | None = None
    noise_multiplier: float | None = None
    statistics: bool = False  # record time and memory, which carry no noise, for the user's own data too
    key: str | None = None  # makes a run repeatable, and so not private


@dataclass
class OptimizerSettings:
    name: str | None = None
    lr: float | None = None
    match_adamw: bool | None = None  # read the rates as AdamW's under independent noise, and convert them for SGD
    full_lr: float | None = None
    momentum: float = 0.9
    weight_decay: float = 0.0
    schedule: str | None = None


@dataclass
class AuditSettings:
    batches: int | None = None  # in an epoch
    width: int | None = None  # of a canary, in coordinates
    trials: int | None = None
    confidence: float = 0.99
    probes: int = 8  # cancelling examples for each shape of the model's weights


@dataclass
class Settings:
    job: str = "speed"
    mech: str = "full"
    engine: str = "dpbench"
    peer_sorts: bool = False
    model: ModelSettings = field(default_factory=ModelSettings)
    task: TaskSettings = field(default_factory=TaskSettings)
    tuning: TuningSettings = field(default_factory=TuningSettings)
    clipping: ClippingSettings = field(default_factory=ClippingSettings)
    noise: NoiseSettings = field(default_factory=NoiseSettings)
    privacy: PrivacySettings = field(default_factory=PrivacySettings)
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    audit: AuditSettings = field(default_factory=AuditSettings)
    batch_size: Any = None  # a number, or "max"
    micro_batch_tokens: int | None = None
    seq_len: int | None = None
    image_size: int | None = None
    steps: int | None = None
    epochs: float | None = None
    eval_every: int | None = None
    precision: str = "fp32"
    device: str = "auto"
    cuda_graphs: bool = True
    shard: bool = False
    seed: int = 0
    memory_limit_gib: float | None = None
    data_dir: str | None = None
    results_dir: str = "results/local"
    rerun: bool = False
    checkpoint_dir: str | None = None
    checkpoint_every: int | None = None
    ignore_unfinished: bool = False

    @property
    def sensitive(self) -> bool:
        """Whether records and logs must go without all that tells of the training data and carries no noise."""
        return not self.privacy.statistics and (bool(self.task.path) or not self.task.public)
