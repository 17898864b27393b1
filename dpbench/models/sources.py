"""What can be known of a model without its weights: its configuration, its kind and how it reads its input."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors
from transformers.models.auto import modeling_auto

from dpbench.errors import OUT_OF_MEMORY_MESSAGES, UsageError, first_line, unknown
from dpbench.settings import ModelSettings

MANIFEST = "dpbench.json"  # in a folder that job=train saved
KINDS = {
    "image": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "encoder": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
}
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
CENTRED = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def is_out_of_memory(error: Exception) -> bool:
    has_known_message = any(message in str(error) for message in OUT_OF_MEMORY_MESSAGES)
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or has_known_message


@contextmanager
def reading(what: str, settings: ModelSettings) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each file format and model class has exceptions of its own
        if isinstance(error, UsageError) or is_out_of_memory(error):
            raise
        raise UsageError(
            f"cannot load the {what} of '{settings.source or settings.name}' ({first_line(error)[:160]}); "
            "check the name and the network, or give model= a folder that save_pretrained wrote"
        ) from error


def read_config(settings: ModelSettings) -> Any:
    """The transformers configuration, or None for another library's model."""
    if settings.library != "transformers":
        return None
    if "model_type" in settings.shape and not settings.pretrained:
        return _build_config(settings.shape)
    if settings.shape and "model_type" not in settings.shape:
        raise UsageError("model.shape changes built-in models only; edit this one's config.json instead")
    if not settings.source:
        raise UsageError(
            f"model={settings.name} has no model.source to load weights from; set it to a hub id or a directory"
        )
    folder = Path(settings.source)
    if settings.source.startswith((".", "/")) or folder.is_dir():
        if (folder / MANIFEST).is_file() and not (folder / "config.json").is_file():
            raise UsageError(f"'{folder}' needs peft or dpbench.load, so model= cannot take it; give its base model")
        if not (folder / "config.json").is_file():
            raise UsageError(
                f"there is no config.json in '{settings.source}'; give a folder that save_pretrained wrote"
            )
    with reading("configuration", settings):
        return transformers.AutoConfig.from_pretrained(settings.source, trust_remote_code=False)


def _build_config(shape: dict[str, Any]) -> Any:
    if shape["model_type"] not in transformers.CONFIG_MAPPING:
        raise unknown("model.shape.model_type", shape["model_type"], chain(*KINDS.values()))
    try:
        _check_shape_keys(shape, transformers.AutoConfig.for_model(shape["model_type"]), "model.shape")
        return transformers.AutoConfig.for_model(**deepcopy(shape))
    except UsageError:
        raise
    except Exception as error:  # each configuration class validates in its own way
        raise UsageError(f"model.shape is not a valid configuration ({' '.join(str(error).split())[:300]})") from error


def _check_shape_keys(shape: dict[str, Any], defaults: Any, path: str) -> None:
    """A configuration class stores any keyword, so a misspelt key would have no effect."""
    for key, value in shape.items():
        if not hasattr(defaults, key) or callable(getattr(defaults, key)):
            raise unknown(f"key of {path}", key, defaults.to_dict())
        nested = getattr(defaults, key)
        is_nested = isinstance(value, dict) and isinstance(nested, transformers.PreTrainedConfig)
        if is_nested and value.get("model_type", nested.model_type) == nested.model_type:
            _check_shape_keys(value, nested, f"{path}.{key}")


def kind_of(config: Any) -> str:
    if config is None:
        return "image"
    is_decoder = getattr(config, "is_decoder", False) or getattr(config, "causal", False)  # BERT and XLM can be either
    if is_decoder and config.model_type in KINDS["causal"] and not getattr(config, "is_encoder_decoder", False):
        return "causal"
    for kind, model_types in KINDS.items():
        if config.model_type in model_types and not getattr(config, "is_encoder_decoder", False):
            return kind
    raise UsageError(
        f"no task here fits a '{config.model_type}' model; use a text encoder, a causal language model "
        "or an image classifier, or train it with dpbench.Trainer"
    )


def read_normalisation(settings: ModelSettings) -> dict[str, list[float]]:
    if settings.library == "torchvision":
        return IMAGENET
    if settings.pretrained:
        try:
            stored, _ = transformers.ImageProcessingMixin.get_image_processor_dict(settings.source)
        except OSError:  # a checkpoint need not come with one
            return CENTRED
        return {name: stored.get(name, default) for name, default in CENTRED.items()}
    return CENTRED


def read_tokenizer(settings: ModelSettings, download: bool) -> Any:
    """The model's tokenizer. Without `download` and without a copy on disk, a stand-in that is good for timing only."""
    try:
        with reading("tokenizer", settings):
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                settings.source, local_files_only=not download, trust_remote_code=False
            )
            if len(tokenizer) <= len(set(tokenizer.all_special_ids)):  # what transformers makes of missing files
                raise OSError("it has no vocabulary")
    except UsageError:
        if download:
            raise
        return _word_counter()
    return tokenizer


def _word_counter() -> Any:
    """One token for each word and each run of punctuation."""
    special = {"cls_token": "<s>", "pad_token": "<pad>", "sep_token": "</s>", "unk_token": "<w>", "mask_token": "<m>"}
    words = Tokenizer(models.WordLevel({token: index for index, token in enumerate(special.values())}, "<w>"))
    words.pre_tokenizer = pre_tokenizers.Split(Regex(r"\w+|[^\w\s]+"), "removed", invert=True)
    words.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, name_or_path="word count", eos_token="</s>", **special
    )
