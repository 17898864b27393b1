"""The gate of `make bench-check`: counted FLOPs and tensor bytes, which are the same on every run."""

import argparse
import json
import sys
from pathlib import Path
from unittest import mock

import torch

from dpbench.cli.commands import options
from dpbench.cli.runner import settings_of
from dpbench.jobs.defaults import resolve
from dpbench.jobs.passes import memory

BASELINE = Path(__file__).with_name("baseline.json")
METRICS = ("flops", "peak_tensor_bytes")
MODELS = {
    "gpt2": "model.shape.n_layer=2 model.shape.n_embd=64 model.shape.n_head=2 model.shape.vocab_size=512 seq_len=32",
    "convnet": "image_size=16",
}
CELLS = [f"gpt2 {mech}" for mech in options("mech")] + [f"convnet {mech}" for mech in ("nonprivate", "full", "ghost")]


def count(cell: str) -> dict[str, int]:
    model, mech = cell.split()
    settings = resolve(
        settings_of([f"model={model}", f"mech={mech}", "device=cpu", "noise.bands=4", *MODELS[model].split()])
    )
    # The choice of kernel is timed, and would make the count depend on the machine.
    with mock.patch("dpbench.kernels.onednn_is_faster", return_value=False):
        metrics = memory(settings, private=settings.clipping.method != "none")
    return {name: metrics[name] for name in METRICS}


def rises(baseline: dict[str, dict[str, int]], cells: list[str]) -> list[str]:
    found = [f"{cell}: no baseline" for cell in cells if cell not in baseline]
    for cell in filter(baseline.__contains__, cells):
        for name, value in count(cell).items():
            if value > baseline[cell][name]:
                found.append(f"{cell}: {name} rose from {baseline[cell][name]:,} to {value:,}")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="accept the counts as the baseline")
    torch.set_num_threads(1)
    if parser.parse_args().write:
        BASELINE.write_text(json.dumps({cell: count(cell) for cell in CELLS}, indent=2) + "\n")
    elif found := rises(json.loads(BASELINE.read_text()), CELLS):
        sys.exit("\n".join([*found, "If that is meant, run `make bench-baseline` and commit the result."]))
    else:
        print(f"No count rose in {len(CELLS)} cells.")


if __name__ == "__main__":
    main()
