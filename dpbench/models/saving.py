"""Saves a trained model in the most widely read format that can hold it, and loads any of them back."""

import shutil
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_model, save_file
from torch import nn

from dpbench.errors import UsageError, first_line, require_choice
from dpbench.files import flush
from dpbench.models.lineage import FORMAT, read_manifest
from dpbench.models.loading import AUTO_CLASSES, Head, Network, build
from dpbench.models.sources import MANIFEST, read_config
from dpbench.models.tuning import tune
from dpbench.records import write
from dpbench.settings import ModelSettings, TuningSettings

# Not the names that transformers looks for: it would load the layers that it knows and drop the rest.
OWN_WEIGHTS, OWN_CONFIG = "weights.safetensors", "architecture"


def save(
    network: Network,
    model: ModelSettings,
    tuning: TuningSettings,
    reader: Any,
    run_fields: dict[str, Any],
    folder: Path,
) -> str:
    """Writes `folder` whole or not at all, and returns the library that loads it. `reader` prepares inputs.

    `run_fields` are the manifest's `privacy` and `run`.
    """
    if network.added_biases:
        tuning = replace(tuning, kinds=["bitfit-add" if kind == "bitfit" else kind for kind in tuning.kinds])
    if model.source and Path(model.source).is_dir():
        model = replace(model, source=str(Path(model.source).resolve()))
    draft = folder.with_name(f".{folder.name}.tmp")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        draft.mkdir(parents=True)
        loader = _write_weights(network, model, tuning, draft)
        reader.save_pretrained(draft)
        manifest = {
            "format": FORMAT,
            "loader": loader,
            "model": {name: getattr(model, name) for name in ("name", "library", "source", "shape", "batch_norm")},
            "head": network.head._asdict(),
            "new_layers": network.new_layers,
            "tuning": asdict(tuning),
            **run_fields,
        }
        write(draft / MANIFEST, manifest)
        for path in (*draft.rglob("*"), draft):
            flush(path)
        shutil.rmtree(folder, ignore_errors=True)  # this same model, if the run was killed before it had its record
        draft.rename(folder)
        flush(folder.parent)
    except (OSError, SafetensorError) as error:
        raise UsageError(
            f"cannot save '{folder}' ({first_line(error)}); make room, and run the same command"
        ) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return loader


def _write_weights(network: Network, model: ModelSettings, tuning: TuningSettings, folder: Path) -> str:
    module = network.module
    if model.library == "transformers":
        module.config.use_cache = True
        if network.peft and model.pretrained and _fits_adapter(tuning):
            network.peft.save_pretrained(folder, save_embedding_layers=False)
            return "peft"
    if network.peft:
        module = network.peft.merge_and_unload()
    if model.library == "transformers":
        with torch.device("meta"):
            stock = type(module)(module.config)
        if stock.state_dict().keys() == module.state_dict().keys():
            module.save_pretrained(folder)
            return "transformers"
        module.config.save_pretrained(folder / OWN_CONFIG)
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())  # each tied tensor once
    kept = {name: tensors[name].detach().contiguous() for name in module.state_dict() if name in tensors}
    save_file(kept, folder / OWN_WEIGHTS)
    return "dpbench"


def _fits_adapter(tuning: TuningSettings) -> bool:
    """Whether all that changed is what peft stores: LoRA layers, new layers, and biases that the base already has."""
    return set(tuning.kinds) <= {"lora", "bitfit"} and not tuning.full_share


def load(folder: str | Path) -> nn.Module:
    """The model that `job=train` saved in `folder`, in evaluation mode."""
    folder = Path(folder)
    if not (folder / MANIFEST).is_file():
        raise UsageError(f"there is no {MANIFEST} in '{folder}'; give the model_dir of a training record")
    manifest = read_manifest(folder / MANIFEST)
    try:
        head, settings = Head(**manifest["head"]), ModelSettings(**manifest["model"])
        tuning = TuningSettings(**manifest["tuning"])
    except TypeError as error:
        raise UsageError(f"'{folder / MANIFEST}' has an unknown field ({error}); upgrade dpbench to read it") from error
    require_choice(f"head.kind in '{folder / MANIFEST}'", head.kind, AUTO_CLASSES)
    if manifest["loader"] == "transformers":
        return getattr(transformers, AUTO_CLASSES[head.kind]).from_pretrained(folder).eval()
    if manifest["loader"] == "peft":
        import peft

        settings = replace(settings, pretrained=True)
        base = build(settings, read_config(settings), head).module
        return peft.PeftModel.from_pretrained(base, str(folder)).eval()

    config = (
        transformers.AutoConfig.from_pretrained(folder / OWN_CONFIG) if settings.library == "transformers" else None
    )
    network = build(settings, config, head._replace(image_size=None) if config else head)
    network.new_layers = manifest["new_layers"]
    tune(network, replace(tuning, kinds=[kind for kind in tuning.kinds if kind != "lora"]))  # LoRA was merged
    load_model(network.module, folder / OWN_WEIGHTS)
    return network.module.eval()
