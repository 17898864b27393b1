"""Turns settings into the task, the model and the optimiser that every job runs."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import huggingface_hub
import numpy as np
import torch
import transformers

from dpbench.clipping.clipper import Clipper
from dpbench.clipping.unclipped import Unclipped
from dpbench.errors import UsageError
from dpbench.jobs.defaults import SPEED_SEQ_LEN
from dpbench.jobs.mechanism import choose_device
from dpbench.jobs.model_checks import ModelChecks
from dpbench.machine import GIB
from dpbench.models import sources, validation
from dpbench.models.loading import Head, Network, build, build_skeleton, find_position_limit, start_training
from dpbench.models.tuning import tune
from dpbench.noise.streams import buffers_that_fit
from dpbench.noise.weights import FastNormals
from dpbench.settings import Settings, TaskSettings
from dpbench.tasks.data import first_rows, read_rows
from dpbench.tasks.examples import Examples
from dpbench.tasks.generation import Generation
from dpbench.tasks.images import Attributes, Images
from dpbench.tasks.own import LABEL, read_own
from dpbench.tasks.sentences import Infilling, WithHead
from dpbench.tasks.shelf import Shelved
from dpbench.tasks.shortcuts import DYNAMIC_PADDING, get_disabled, is_enabled
from dpbench.tasks.task import Task
from dpbench.tasks.tokenization import restrict_to_embedding
from dpbench.training.exactness import check_exactness
from dpbench.training.sharding import shard

# Of the free memory, for noise buffers that were asked for, and for those that a plan chooses.
ASKED_SHARE, CHOSEN_SHARE = 0.8, 0.25


class Workload:
    """Refuses a task that does not fit the model. A user's data is read at once, and the weights come with `load`."""

    def __init__(self, settings: Settings, legacy_data: bool = False) -> None:
        """With `legacy_data`, a user's data is read as version 0.1.0 read it, to resume its checkpoints."""
        self._legacy_data = legacy_data
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        huggingface_hub.logging.set_verbosity_error()
        self.settings, self.device = settings, choose_device(settings.device)
        validation.check_model_settings(settings.model)
        self.config = sources.read_config(settings.model)
        validation.check_shape_matches(settings.model, self.config)
        self.seq_len: int | None = None
        self.reader: Any = None  # the tokenizer or image processor
        self._rows: dict[bool, Any] = {}
        self._labels: list[str] | None = None
        self._text_splits: list[Examples] = []
        self._input_columns, self._label_column = list(settings.task.columns), settings.task.label or None
        kind = sources.kind_of(self.config)
        if settings.task.kind != "synthetic" and (kind == "image") != (settings.task.kind == "images"):
            other = "convnet or vit-base" if kind != "image" else "roberta-base or gpt2"
            raise UsageError(f"model={settings.model.name} cannot read task={settings.task.name}; try {other}")
        self.task, self.head = self._image_task() if kind == "image" else self._text_task(kind)
        self._checks = ModelChecks(settings.model, self.task, self.seq_len, self.device)

    def _image_task(self) -> tuple[Task, Head]:
        settings = self.settings
        size = settings.image_size or getattr(self.config, "image_size", 224)
        if size < (patch := getattr(self.config, "patch_size", 1)):
            raise UsageError(f"image_size={size} is less than one patch; use at least {patch}")
        normalisation = sources.read_normalisation(settings.model)
        self.reader = transformers.ViTImageProcessor(size={"height": size, "width": size}, **normalisation)
        task = self._with_own_data(size)
        if labels := task.attributes:
            return Attributes(task, size, **normalisation), Head("image classes", len(labels), size, labels=labels)
        return Images(task, size, **normalisation), Head("image classes", task.classes, size, labels=self._labels)

    def _text_task(self, kind: str) -> tuple[Task, Head]:
        settings, head_kind = self.settings, self._choose_head_kind(kind)
        with validation.refuse_on_failure(settings.model, "be built from its configuration"):
            skeleton = build_skeleton(self.config, head_kind)
            position_limit = find_position_limit(skeleton) or 2**30
            text_config = skeleton.config.get_text_config()
            vocabulary_size = text_config.vocab_size
        if settings.job == "train":
            validation.check_reloadable(settings.model, skeleton)
        self.seq_len = settings.seq_len or min(settings.task.seq_len or SPEED_SEQ_LEN, position_limit)
        if not 2 <= self.seq_len <= position_limit:
            raise UsageError(
                f"seq_len={self.seq_len} does not fit model={settings.model.name}; use 2 to {position_limit}"
            )

        pads = [getattr(text_config, "pad_token_id", None)]
        if settings.task.kind != "synthetic":
            self.reader = sources.read_tokenizer(settings.model, download=settings.job == "train")
            restrict_to_embedding(self.reader, vocabulary_size)
            pads += [self.reader.pad_token_id, self.reader.eos_token_id]
        pad = next((each for each in pads if each is not None and 0 <= each < vocabulary_size), 0)
        task = self._with_own_data()
        arguments = task, self.reader, vocabulary_size, pad, self.seq_len
        if head_kind == "causal":
            return Generation(*arguments, position_limit, force_gpt2_format=self._legacy_data), Head(head_kind)
        if head_kind == "masked":
            return Infilling(*arguments), Head(head_kind)
        return WithHead(*arguments), Head(head_kind, task.classes, pad_token_id=pad, labels=self._labels)

    def _choose_head_kind(self, kind: str) -> str:
        task = self.settings.task
        if task.kind == "generation":
            if kind != "causal":
                raise UsageError(f"task={task.name} needs a causal language model; try model=gpt2")
            return kind
        if task.head is False and kind != "masked" and task.kind == "sentences":
            raise UsageError("text infilling needs a masked language model; set task.head=true, or try roberta-base")
        if not task.head and (kind, task.kind) in (("causal", "synthetic"), ("masked", "sentences")):
            return kind
        if self.config.model_type not in sources.KINDS["encoder"]:
            raise UsageError(
                f"transformers has no classification head for a '{self.config.model_type}' model; try roberta-base"
            )
        return "text classes"

    def _with_own_data(self, image_size: int | None = None) -> TaskSettings:
        task = self.settings.task
        if not task.path:
            return task
        data = read_own(task, image_size, positional_holdout=self._legacy_data, legacy_cells=self._legacy_data)
        self._labels, self._input_columns, self._label_column = data.labels, data.input_columns, data.label_column
        self._rows = {False: first_rows(data.train, task, False), True: data.held and first_rows(data.held, task, True)}
        return replace(task, columns=data.inputs, label=LABEL, classes=len(data.labels))

    def describe_data(self) -> dict[str, Any]:
        """What the run trains on, ready for JSON. It holds column names and labels, and no other cell."""
        task = self.settings.task
        if isinstance(self.task, Generation | WithHead):
            layout = self.task.describe_format() if self.reader else f"random sequences of {self.seq_len} tokens"
        else:
            size = self.head.image_size
            layout = f"RGB images of {size} x {size} pixels, with the loss on a new classification head"
        class_count = 0 if isinstance(self.task, Generation) else task.classes
        return {
            "columns": list(self._input_columns),
            "label_column": self._label_column,
            "labels": list(self._labels or task.attributes or map(str, range(class_count))),
            "format": layout,
        }

    def rows(self, evaluation: bool) -> Any:
        """None where the user asked for no evaluation."""
        if evaluation not in self._rows:
            self._rows[evaluation] = read_rows(self.settings.task, self.settings.data_dir, evaluation)
        return self._rows[evaluation]

    def examples(self, rows: Any) -> Examples:
        large = self.settings.task.path or self.settings.task.attributes  # CelebA's pixels take 18 GiB
        examples = Shelved(rows, self.task.encode) if large else self.task.encode(rows)
        if self.seq_len:
            self._text_splits.append(examples)
        return examples

    def build(self) -> Network:
        torch.manual_seed(self.settings.seed)
        model = self.settings.model
        with validation.refuse_on_failure(model, "be built"), nullcontext() if model.pretrained else FastNormals():
            network = build(model, self.config, self.head)
        validation.check_weights_loaded(model, network)
        with validation.refuse_on_failure(model, f"take tuning={'+'.join(self.settings.tuning.kinds)}"):
            tune(network, self.settings.tuning)
        return network

    def whole(self, network: Network) -> Network:
        """A sharded network's frozen weights are loaded again, on the CPU."""
        if not self.settings.shard:
            return network
        whole = self.build()
        trained = {name: each for name, each in network.module.named_parameters() if each.requires_grad}
        whole.module.load_state_dict(trained, strict=False)
        return whole

    def load(self) -> Network:
        network = self.build()
        if self.settings.shard:
            shard(network.module, self.device)
        start_training(network.module.to(self.device))
        if self.config and self.device.type == "cpu" and self.settings.precision == "bf16":
            # The CPU's fused attention is several times slower in bfloat16 than the plain products.
            network.module.set_attn_implementation("eager")
        if self.config:  # the other libraries' models take no shortcut
            self._check_loss(network.module)
        return network

    def _check_loss(self, model: torch.nn.Module) -> None:
        """With every parameter trainable that any phase trains."""
        frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
        if self.settings.tuning.full_share and self.settings.job == "train":
            model.requires_grad_(True)
        self._checks.check_loss(model)
        if isinstance(self.task, Generation | WithHead) and self.settings.clipping.method != "none":
            self._checks.check_padding(model, self.task.pad)
        for parameter in frozen:
            parameter.requires_grad_(False)

    def check(self, accumulator: Clipper | Unclipped) -> dict[str, Any]:
        """Runs the remaining checks on synthetic examples, and returns their findings for the record."""
        settings, checks, findings = self.settings, self._checks, {}
        if not is_enabled(accumulator.model, DYNAMIC_PADDING):
            for examples in self._text_splits:
                examples.lengths = np.full_like(examples.lengths, self.seq_len)
        for length in sorted({int(bound(split.lengths)) for split in self._text_splits for bound in (np.min, np.max)}):
            checks.check_length(accumulator.model, length)
        if settings.job == "train" and isinstance(self.task, Generation) and self.task.has_prompt and self.rows(True):
            checks.check_generation(accumulator.model)
        if isinstance(accumulator, Clipper):
            with validation.refuse_on_failure(settings.model, "be clipped per example"):
                check_exactness(accumulator, self.task.loss, checks.create_examples(checks.probe_lengths))
            findings["slow_path"] = accumulator.slow_path
        return findings | {"disabled_shortcuts": sorted(get_disabled(accumulator.model))}

    def max_buffers(self, model: torch.nn.Module) -> int:
        """Of the noise, for the parameters that train now."""
        noise, limit = self.settings.noise, self.settings.memory_limit_gib
        numbers = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        share = ASKED_SHARE if noise.bands or noise.buffers else CHOSEN_SHARE
        return buffers_that_fit(numbers, self.device, int(limit * GIB) if limit else None, share)

    def optimizer(self, model: torch.nn.Module) -> torch.optim.Optimizer:
        options = self.settings.optimizer
        assert options.lr
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if options.name == "sgd":
            return torch.optim.SGD(
                trainable, options.lr, options.momentum, weight_decay=options.weight_decay, fused=True
            )
        betas = (options.momentum, 0.999)
        return torch.optim.AdamW(trainable, options.lr, betas, weight_decay=options.weight_decay, fused=True)


def count_parameters(network: Network) -> dict[str, int]:
    parameters = list(network.module.parameters())
    return {
        "parameters": sum(each.numel() for each in parameters),
        "trainable_parameters": sum(each.numel() for each in parameters if each.requires_grad),
    }
