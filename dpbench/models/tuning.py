"""Chooses which parameters train, adding the layers that a tuning needs."""

import re
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from dpbench.errors import UsageError
from dpbench.models.adapters import Adapter, attach_adapters
from dpbench.models.loading import Network
from dpbench.settings import TuningSettings

CONVOLUTIONS = r"conv2|features\.\d+|layer\.1\.convolution"
# LoRA goes on the queries and values, adapters after the last product of each attention and MLP block.
LORA_TARGETS = rf"query|value|(?:[qv]|query|value)_proj|[qv]_lin|c_attn|query_key_value|qkv_proj|Wqkv|{CONVOLUTIONS}"
ADAPTER_TARGETS = rf"output\.dense|c_proj|o_proj|out_proj|down_proj|fc2|out_lin|lin2|dense_4h_to_h|{CONVOLUTIONS}"


def tune(network: Network, settings: TuningSettings) -> None:
    """Sets `requires_grad` for the union of `settings.kinds`."""
    module, kinds = network.module, settings.kinds
    chosen: set[nn.Parameter] = set()
    if "bitfit-add" in kinds or ("bitfit" in kinds and not _biases(network, None)):
        _add_biases(network)
    if "bitfit" in kinds or "bitfit-add" in kinds:
        chosen |= _biases(network, settings.biases)
        if not chosen:
            raise UsageError(f"the model has no {' or '.join(settings.biases)} bias; widen tuning.biases")
        if settings.random_control:
            chosen = _random_biases(network, sum(bias.numel() for bias in chosen))
    if "last-layer" in kinds and not network.head.classes:
        chosen |= set(_untied_head(module).parameters())
    if "adapter" in kinds or "compacter" in kinds:
        layers = _targets(network, settings.targets or ADAPTER_TARGETS).values()
        attach_adapters({layer: _width(layer) for layer in layers}, settings.rank, compact="compacter" in kinds)
        chosen |= {p for layer in module.modules() if isinstance(layer, Adapter) for p in layer.parameters()}
    if "lora" in kinds:
        _add_lora(network, settings, with_biases=bool(chosen))
        chosen |= {parameter for name, parameter in module.named_parameters() if ".lora_" in name}
    chosen |= {parameter for name in network.new_layers for parameter in module.get_submodule(name).parameters()}
    for name, parameter in module.named_parameters():
        # peft trains a copy of a new layer, and keeps the original unused.
        parameter.requires_grad_(("full" in kinds or parameter in chosen) and ".original_module." not in name)
    for name in network.unused_layers:
        module.get_submodule(name).requires_grad_(False)


def _pretrained_layers(network: Network) -> dict[str, nn.Module]:
    excluded = tuple(f"{name}." for name in (*network.new_layers, *network.unused_layers))
    return {name: layer for name, layer in network.module.named_modules() if not f"{name}.".startswith(excluded)}


def _biases(network: Network, groups: list[str] | None) -> set[nn.Parameter]:
    return {
        layer.bias
        for name, layer in _pretrained_layers(network).items()
        if isinstance(getattr(layer, "bias", None), nn.Parameter)
        and isinstance(layer.bias, nn.Parameter)
        and (groups is None or _bias_group(name, layer) in groups)
    }


def _random_biases(network: Network, numbers: int) -> set[nn.Parameter]:
    """Whole biases in a random order, each taken if it still fits in `numbers`."""
    biases, chosen = _biases(network, None), set()
    ordered = [parameter for parameter in network.module.parameters() if parameter in biases]
    for place in torch.randperm(len(ordered), device="cpu").tolist():
        if ordered[place].numel() <= numbers:
            chosen.add(ordered[place])
            numbers -= ordered[place].numel()
    return chosen


def _bias_group(name: str, layer: nn.Module) -> str:
    if "Norm" in type(layer).__name__:
        return "norm"
    if re.search("attn|attention", name):
        return "attention"
    return "mlp" if re.search(r"mlp|ffn|intermediate|output\.dense|fc\d", name) else "other"


def _add_biases(network: Network) -> None:
    """BiTFiT-Add: a zero bias for each linear layer and convolution without one, the vocabulary head aside."""
    module = network.module
    vocabulary = module.get_output_embeddings() if not network.head.classes else None
    for layer in _pretrained_layers(network).values():
        if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is None and layer is not vocabulary:
            layer.bias, network.added_biases = nn.Parameter(torch.zeros(_width(layer))), True
    for flag in ("attention_bias", "mlp_bias"):  # by which transformers builds a Llama with them
        if hasattr(getattr(module, "config", None), flag):
            setattr(module.config, flag, True)


def _untied_head(module: Any) -> nn.Module:
    head = module.get_output_embeddings()
    for name, parameter in list(head.named_parameters()):
        setattr(head, name, nn.Parameter(parameter.detach().clone()))
    module.config.tie_word_embeddings = module.config.get_text_config().tie_word_embeddings = False
    return head


def _width(layer: Any) -> int:
    return layer.nf if isinstance(layer, Conv1D) else len(layer.weight)


def _targets(network: Network, pattern: str) -> dict[str, nn.Module]:
    layers = {
        name: layer
        for name, layer in _pretrained_layers(network).items()
        if isinstance(layer, nn.Linear | nn.Conv2d | Conv1D) and ".adapter." not in name
    }
    matched = {name: layer for name, layer in layers.items() if re.search(rf"(^|\.)({pattern})$", name)}
    if not matched:
        endings = "|".join(sorted({name.rpartition(".")[2] for name in layers}))
        raise UsageError(f"no layer's name ends in a target; set tuning.targets to some of '{endings}'")
    return matched


def _add_lora(network: Network, settings: TuningSettings, with_biases: bool) -> None:
    import peft

    targets = _targets(network, settings.targets or LORA_TARGETS)
    if any(hasattr(layer, "adapter") for layer in targets.values()):  # the two could not be merged for saving
        raise UsageError("LoRA and the adapters would sit on the same layers of this model; choose one of them")
    config = peft.LoraConfig(
        r=settings.rank,
        lora_alpha=settings.rank,
        target_modules=list(targets),
        fan_in_fan_out=all(isinstance(layer, Conv1D) for layer in targets.values()),
        bias="all" if with_biases else "none",
        modules_to_save=network.new_layers or None,
    )
    network.peft = peft.get_peft_model(network.module, config)
