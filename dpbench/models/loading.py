"""Builds a model, with pretrained or random weights and the head that a task needs."""

import math
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

from dpbench.errors import UsageError
from dpbench.models.convnet import ConvNet
from dpbench.models.sources import reading
from dpbench.settings import ModelSettings

AUTO_CLASSES = {
    "causal": "AutoModelForCausalLM",
    "masked": "AutoModelForMaskedLM",
    "text classes": "AutoModelForSequenceClassification",
    "image classes": "AutoModelForImageClassification",
}
POSITION_LIMIT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
HEAD_INIT_STD = 0.02  # transformers' default initializer_range
WEIGHTS_FILE = "model.safetensors"


class Head(NamedTuple):
    kind: str  # a key of AUTO_CLASSES
    classes: int | None = None
    image_size: int | None = None
    pad_token_id: int | None = None
    labels: list[str] | None = None  # the classes' names, for a user's data


@dataclass
class Network:
    module: Any
    head: Head
    new_layers: list[str]  # those with no pretrained weights, which every tuning trains
    added_biases: bool = False
    peft: Any = None  # peft's wrapper around `module`, which knows how to save its LoRA layers
    missing_weights: list[str] = field(default_factory=list)  # absent from the checkpoint, and not of a new head
    unused_layers: list[str] = field(default_factory=list)  # a multimodal model's other towers, which stay frozen


def build(settings: ModelSettings, config: Any, head: Head) -> Network:
    if settings.library == "transformers":
        network = _from_transformers(settings, config, head)
    elif settings.library == "torchvision":
        network = _from_torchvision(settings, head)
    else:
        assert head.classes and head.image_size
        if head.image_size < 8:
            raise UsageError(
                f"the ConvNet pools three times, so image_size={head.image_size} is too small; use 8 or more"
            )
        network = Network(ConvNet(head.classes, head.image_size), head, ["fc"])
    _separate_examples(network, settings.batch_norm)
    if settings.dropout is False:
        _remove_dropout(network.module)
    if any(isinstance(each, nn.Conv2d) and each.stride != each.kernel_size for each in network.module.modules()):
        network.module.to(memory_format=torch.channels_last)
    return network


def build_skeleton(config: Any, kind: str) -> Any:
    """The transformers model for a key of `AUTO_CLASSES`, on the meta device, where it takes no memory."""
    with torch.device("meta"):
        return getattr(transformers, AUTO_CLASSES[kind]).from_config(deepcopy(config))


def find_position_limit(module: Any) -> int | None:
    """The longest sequence that a text model accepts, if it has a limit."""
    config = module.config.get_text_config()
    limits = [limit for name in POSITION_LIMIT_KEYS if (limit := getattr(config, name, None)) and limit > 0]
    if not limits:
        return None
    # A position table with a padding index, as in RoBERTa, numbers its positions from the next index.
    offsets = [
        layer.padding_idx + 1
        for name, layer in module.named_modules()
        if "position" in name and getattr(layer, "padding_idx", None) is not None
        if isinstance(getattr(layer, "weight", None), torch.Tensor) and len(layer.weight) == limits[0]
    ]
    return limits[0] - max(offsets, default=0)


def _configure(config: Any, head: Head) -> None:
    text_config = config.get_text_config()
    config.use_cache = text_config.use_cache = False
    if head.classes:
        config.id2label = dict(enumerate(head.labels or [f"LABEL_{index}" for index in range(head.classes)]))
        config.label2id = {label: index for index, label in config.id2label.items()}
        config.problem_type = None  # that of the checkpoint's old head
    if head.kind == "text classes":  # decoders find the last token by it
        config.pad_token_id = text_config.pad_token_id = head.pad_token_id
    if getattr(config, "activation_function", None) == "gelu_new":  # the same function in one operation, not eight
        config.activation_function = "gelu_pytorch_tanh"
    if hasattr(config, "rescale_every"):  # RWKV would rescale its weights in place for evaluation in float16
        config.rescale_every = 0


def _from_transformers(settings: ModelSettings, config: Any, head: Head) -> Network:
    _configure(config, head)
    auto = getattr(transformers, AUTO_CLASSES[head.kind])
    unloaded: set[str] = set()
    if settings.pretrained:
        with reading("weights", settings):
            module, report = auto.from_pretrained(
                settings.source,
                config=config,
                dtype=torch.float32,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                trust_remote_code=False,
            )
        unloaded = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    else:
        if head.image_size and hasattr(config, "image_size"):
            config.image_size = head.image_size
        module = auto.from_config(config, dtype=torch.float32)
    heads = [
        name
        for name, child in module.named_children()
        if head.classes and child is not module.base_model and any(True for _ in child.parameters())
    ]
    if head.classes and settings.pretrained:
        _reset_classifier(module, heads, unloaded, head.classes)
    outside_heads = sorted(name for name in unloaded if name.split(".")[0] not in heads)
    # A pooler belongs to the classification head, but is stored in the base model. Language models have none.
    missing = [name for name in outside_heads if not (head.classes and "pooler" in name)]
    new_layers = heads + sorted({name.rpartition(".")[0] for name in outside_heads} - {""})
    return Network(module, head, new_layers, missing_weights=missing, unused_layers=_find_other_towers(module))


def _reset_classifier(module: Any, heads: list[str], unloaded: set[str], class_count: int) -> None:
    """transformers keeps a checkpoint's classifier if it has `class_count` classes, and else its hidden layers."""
    layers = {
        name: layer
        for name, layer in module.named_modules()
        if name.split(".")[0] in heads and isinstance(layer, nn.Linear | nn.Conv2d)
    }
    loaded = [layer for name, layer in layers.items() if f"{name}.weight" not in unloaded]
    if any(len(layer.weight) == class_count for layer in loaded):
        generator = torch.Generator().manual_seed(torch.initial_seed())  # leaves the global generator's draws alone
        for layer in loaded:
            nn.init.normal_(layer.weight, std=HEAD_INIT_STD, generator=generator)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


def _find_other_towers(module: Any) -> list[str]:
    """The layers beside a nested text model. Text gives them no gradient, so training would only add noise to them."""
    text_config = module.config.get_text_config()
    if text_config is module.config:
        return []
    base_model = module.base_model
    children = dict(base_model.named_children())
    text_models = [name for name, child in children.items() if getattr(child, "config", None) is text_config]
    if base_model is module or getattr(base_model, "config", None) is text_config or len(text_models) != 1:
        return []
    return [f"{module.base_model_prefix}.{name}" for name in children if name not in text_models]


def _from_torchvision(settings: ModelSettings, head: Head) -> Network:
    import torchvision
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    with reading("weights", settings):
        own_weights = settings.pretrained and not settings.source
        module = torchvision.models.get_model(settings.shape["name"], weights="DEFAULT" if own_weights else None)
        if settings.pretrained and settings.source:
            is_local = Path(settings.source).is_dir()
            path = Path(settings.source, WEIGHTS_FILE) if is_local else hf_hub_download(settings.source, WEIGHTS_FILE)
            module.load_state_dict(load_file(path))
    linear_layers = [each for each in module.named_modules() if isinstance(each[1], nn.Linear)]
    if not linear_layers:
        raise UsageError(f"torchvision's {settings.shape['name']} has no linear classifier to replace with a new head")
    name, last = linear_layers[-1]
    assert head.classes
    module.set_submodule(name, nn.Linear(last.in_features, head.classes))
    return Network(module, head, [name])


def _separate_examples(network: Network, batch_norm: str | None) -> None:
    """BatchNorm mixes examples. It becomes GroupNorm here, or keeps its statistics frozen by `start_training`."""
    for name, layer in list(network.module.named_modules()):
        if batch_norm == "group" and isinstance(layer, nn.modules.batchnorm._BatchNorm):
            group_norm = nn.GroupNorm(math.gcd(32, layer.num_features), layer.num_features, layer.eps)
            group_norm.weight, group_norm.bias = layer.weight, layer.bias
            network.module.set_submodule(name, group_norm)


def _remove_dropout(module: nn.Module) -> None:
    """Attention layers often hold their rate as a plain number."""
    for layer in module.modules():
        if isinstance(layer, nn.modules.dropout._DropoutNd):
            layer.p = 0.0
        for name, value in vars(layer).items():
            if "dropout" in name and isinstance(value, float):
                setattr(layer, name, 0.0)


def start_training(module: nn.Module) -> None:
    module.train()
    for layer in module.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.eval()
