"""Refuses model settings that would be ignored, and weights that would silently stay random."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from dpbench.errors import UsageError, first_line, unknown
from dpbench.models.loading import Network
from dpbench.models.sources import KINDS, is_out_of_memory
from dpbench.settings import ModelSettings

SHOWN_WEIGHT_COUNT = 3


@contextmanager
def refuse_on_failure(settings: ModelSettings, action: str, remedy: str = "") -> Iterator[None]:
    """Turns an exception from the model's own code into a `UsageError`. The block must not see private data."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UsageError) or is_out_of_memory(error):
            raise
        cause = f"{type(error).__name__}: {first_line(error)[:200]}"
        raise UsageError(f"model={settings.name} cannot {action} ({cause}){remedy and f'; {remedy}'}") from error


def check_model_settings(settings: ModelSettings) -> None:
    if settings.library == "dpbench" and (settings.source or settings.shape):
        key = "source" if settings.source else "shape"
        raise UsageError(
            f"model.library=dpbench is the built-in ConvNet and takes no model.{key}; "
            "train a model class of your own with dpbench.Trainer"
        )
    if settings.library == "torchvision":
        import torchvision

        for key in settings.shape.keys() - {"name"}:
            raise UsageError(f"model.shape.{key} is not supported; a torchvision model takes only model.shape.name")
        if (name := settings.shape.get("name")) not in (names := torchvision.models.list_models(torchvision.models)):
            raise unknown("torchvision classifier in model.shape.name", name, names)


def check_shape_matches(settings: ModelSettings, config: Any) -> None:
    """Pretrained weights come with their own configuration, which `model.shape` cannot change."""
    if config is None or not settings.pretrained:
        return
    for key, expected, actual in _list_differences(settings.shape, config):
        raise UsageError(
            f"model.shape.{key}={expected}, but the pretrained '{settings.source}' has {actual}; give "
            f"model={settings.source} to use it unchanged, or model.pretrained=false for random weights"
        )


def _list_differences(shape: Mapping[str, Any], config: Any, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    for key, expected in shape.items():
        actual = config.get(key) if isinstance(config, Mapping) else getattr(config, key, None)
        if isinstance(expected, Mapping):
            yield from _list_differences(expected, actual, f"{prefix}{key}.")
        elif expected is not None and expected != (list(actual) if isinstance(actual, tuple) else actual):
            yield prefix + key, expected, actual


def check_reloadable(settings: ModelSettings, module: Any) -> None:
    """The text part of some multimodal models is saved under a model type that no auto class loads."""
    if not any(module.config.model_type in model_types for model_types in KINDS.values()):
        raise UsageError(
            f"model={settings.name} would be saved as a '{module.config.model_type}' model, which transformers' auto "
            "classes cannot load; train it with dpbench.Trainer"
        )


def check_weights_loaded(settings: ModelSettings, network: Network) -> None:
    if names := network.missing_weights:
        base_prefix = f"{network.module.base_model_prefix}."
        lacks_head_only = network.head.kind == "masked" and not any(name.startswith(base_prefix) for name in names)
        remedy = "set task.head=true" if lacks_head_only else "give a complete checkpoint that matches its config.json"
        raise UsageError(
            f"'{settings.source}' has no weights of the right shape for {len(names)} of the model's tensors, such as "
            f"{', '.join(names[:SHOWN_WEIGHT_COUNT])}; {remedy}"
        )
