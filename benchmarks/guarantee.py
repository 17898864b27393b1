"""Measures what rounding and the cipher do to one logical batch. docs/clipping-bound.md has the results.

python benchmarks/guarantee.py task=e2e model=distilgpt2 model.pretrained=true batch_size=64 --measure removal
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from statistics import median
from unittest import mock

import numpy as np
import torch

from dpbench.cli.runner import settings_of
from dpbench.clipping.clipper import Clipper
from dpbench.clipping.ghost import compute_ghost_terms
from dpbench.clipping.gradients import Factored, Outer, Patches
from dpbench.clipping.norms import compute_norm
from dpbench.jobs.bench import Bench
from dpbench.jobs.defaults import resolve
from dpbench.measure.timing import in_turns
from dpbench.privacy.planning import plan
from dpbench.training.step import Step

MAX_NORM = 1e-3  # small enough to clip every example
DATASET_SIZE = 67349  # SST-2's, for timing the sampler
MATERIALIZED_TOKENS = 256  # in a micro-batch whose per-example gradients are all held


class ClippedSum:
    """The training step without noise or an update. Calling it returns the sum of these examples, in clipping norms."""

    def __init__(self, bench: Bench, method: str, micro_batch_tokens: int | None) -> None:
        model, settings = bench.network.module, bench.settings
        optimizer = torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0)
        options = settings.precision, micro_batch_tokens, settings.cuda_graphs
        self._step = Step(model, bench.workload.task.loss, optimizer, *options)
        self._bench, self._clipper = bench, Clipper(model, MAX_NORM, method)

    def __call__(self, indices: np.ndarray) -> torch.Tensor:
        self._step(self._bench.noise(private=False), 0, self._clipper, self._bench.examples, indices)
        return self._step.buffer * (self._bench.settings.batch_size / MAX_NORM)


def measure_removals(bench: Bench, removal_count: int) -> str:
    compute_sum = ClippedSum(bench, bench.settings.clipping.method, bench.settings.micro_batch_tokens)
    whole = compute_sum(bench.indices)
    by_length = np.argsort(bench.examples.lengths[bench.indices], kind="stable")
    removed = by_length[np.linspace(0, len(by_length) - 1, removal_count).astype(int)]
    shifts = [compute_norm(whole - compute_sum(np.delete(bench.indices, index))) for index in removed]
    return f"one removal moves the sum by {median(shifts):.5f} C (median of {len(shifts)}), at most {max(shifts):.5f} C"


def measure_overclipping(bench: Bench) -> str:
    actual = ClippedSum(bench, "bookkeeping", micro_batch_tokens=0)(bench.indices[:8])
    expected = ClippedSum(bench, "materialize", MATERIALIZED_TOKENS)(bench.indices[:8])
    return f"ghost norms shorten the sum by {1 - compute_norm(actual) / compute_norm(expected):.3%}"


def compute_terms_as_in_gpu_bf16(uses: list[Factored]) -> torch.Tensor:
    with mock.patch.object(Outer, "sums_in_bfloat16", True), mock.patch.object(Patches, "sums_in_bfloat16", True):
        return compute_ghost_terms(uses)


def measure_gpu_allowance(bench: Bench) -> str:
    """Clip float32 gradients on the CPU by the bound that a GPU would use for them in bf16."""
    with (
        mock.patch("dpbench.clipping.sums.compute_ghost_terms", compute_terms_as_in_gpu_bf16),
        mock.patch("dpbench.clipping.sums.find_overclipped_examples", return_value=None),
    ):
        return f"with a GPU's bf16 allowance, {measure_overclipping(bench)}"


def measure_randomness(bench: Bench) -> str:
    noise, batch_size = bench.noise(private=True), bench.settings.batch_size
    sampling_plan = plan(examples=max(DATASET_SIZE, batch_size), batch_size=batch_size, steps=1, noise_multiplier=1)

    def draw_randomness() -> None:
        sampling_plan.sample(0, noise.key)
        noise.draw(0, bench.step.buffer, 1.0)

    step_s, draw_s = map(median, in_turns([bench.own(True, noise), draw_randomness], bench.device, 3))
    return f"noise and sampling take {draw_s * 1e3:.2f} ms of a {step_s * 1e3:.1f} ms step: {draw_s / step_s:.2%}"


def main() -> None:
    measurements: dict[str, Callable[[Bench], str]] = {
        "removal": lambda bench: measure_removals(bench, arguments.removals),
        "overclipping": measure_overclipping,
        "gpu-allowance": measure_gpu_allowance,
        "randomness": measure_randomness,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="settings of job=speed")
    parser.add_argument("--measure", nargs="+", choices=measurements, required=True)
    parser.add_argument("--removals", type=int, default=8, help="examples to remove, evenly spaced by length")
    parser.add_argument("--tf32", action="store_true", help="allow TF32 in float32 matrix multiplications")
    arguments = parser.parse_args()
    torch.backends.cuda.matmul.fp32_precision = "tf32" if arguments.tf32 else "ieee"
    settings = resolve(settings_of(arguments.overrides))
    bench = Bench(replace(settings, model=replace(settings.model, dropout=False)))
    for name in arguments.measure:
        print(measurements[name](bench), flush=True)


if __name__ == "__main__":
    main()
