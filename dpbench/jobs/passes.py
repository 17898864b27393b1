"""The passes of `job=speed`. Each runs in a process of its own."""

import math
import warnings
from copy import deepcopy
from dataclasses import replace
from statistics import median
from typing import Any

import numpy as np
import torch

from dpbench.errors import UsageError
from dpbench.jobs.bench import Bench
from dpbench.jobs.workload import count_parameters
from dpbench.kernels import onednn_is_faster
from dpbench.machine import GIB, peak_resident_bytes, safe_memory_bytes
from dpbench.measure import gpu
from dpbench.measure.complexity import PaperFormula
from dpbench.measure.counting import Counter, storage_bytes
from dpbench.measure.isolation import OutOfMemory
from dpbench.measure.memory import forget_peak, peak_memory
from dpbench.measure.timing import in_turns, joules_of, product_flops_per_s, speed_ratio, throughput
from dpbench.noise.streams import Noise
from dpbench.peers.checking import sum_error
from dpbench.settings import Settings
from dpbench.tasks.examples import MicroBatcher

NOISE_DRAWS = 3


def timing(settings: Settings) -> dict[str, Any]:
    """Of the step as set and, if that clips, of the same step without privacy, and with plain Gaussian noise."""
    bench, private = Bench(settings), settings.clipping.method != "none"
    metrics = _shape(bench) | bench.workload.check(bench.summer)
    noise = bench.noise(private)
    runs = [bench.own(True, noise), bench.own(False)] if private else [bench.own(False)]
    if unusual := settings.noise.kind not in ("gaussian", "none"):
        runs.append(bench.own(True, bench.noise(True, independent=True)))
    own, *plain = in_turns(runs, bench.device, settings.steps)
    if unusual:
        metrics |= speed_ratio("independent_speed_ratio", own, plain[1]) | {"noise_s": _noise_seconds(bench, noise)}
    if private:
        metrics |= speed_ratio("speed_ratio", own, plain[0]) | {"nonprivate": throughput(plain[0], settings.batch_size)}
    if bench.device.type == "cuda":
        metrics |= {"step_energy_j": joules_of(runs[0], bench.device)} | _graphs(bench)
    peak = product_flops_per_s(bench.device, settings.precision)
    return throughput(own, settings.batch_size) | metrics | {"product_flops_per_s": peak}


def _graphs(bench: Bench) -> dict[str, Any]:
    replays = bench.step.replays
    return {"without_graphs": replays.refusal if replays else "they are switched off"}


def _noise_seconds(bench: Bench, noise: Noise) -> float:
    """Of a step's draw alone, which a ratio of whole steps is too coarse to show."""
    out, steps = bench.step.buffer, iter(range(noise.plan.steps - NOISE_DRAWS - 1, noise.plan.steps))
    return median(in_turns([lambda: noise.draw(next(steps), out, 1.0)], bench.device, NOISE_DRAWS)[0])


def peer_timing(settings: Settings) -> dict[str, Any]:
    """Of the peer, in turns with dpbench on a copy of the same model and the same batch."""
    warnings.simplefilter("ignore")  # the peers' hooks are deprecated ones
    bench = Bench(settings)
    task, model = bench.workload.task, bench.network.module
    probe = task.invent([min(8, bench.workload.seq_len or 1)] * 2, np.random.default_rng(0))
    (batch,) = MicroBatcher(bench.device, tokens=0)(probe, np.arange(2))
    error = sum_error(settings.engine, deepcopy(model), task.stock_loss, batch)
    runs = [bench.peer(deepcopy(model)), bench.own(settings.clipping.method != "none")]
    peer, own = in_turns(runs, bench.device, settings.steps)
    metrics = throughput(peer, settings.batch_size) | _shape(bench) | speed_ratio("dpbench_lead", own, peer)
    if bench.device.type == "cuda":
        metrics |= {"step_energy_j": joules_of(runs[0], bench.device)} | _graphs(bench)
    return metrics | {"sum_error": error, "dpbench": throughput(own, settings.batch_size)}


def _shape(bench: Bench) -> dict[str, Any]:
    seq_len = bench.workload.seq_len
    return count_parameters(bench.network) | {
        "onednn_products": bench.device.type == "cpu" and onednn_is_faster(),
        "batch_size": bench.settings.batch_size,
        "seq_len": seq_len,
        "image_size": bench.network.head.image_size,
        "tokens_per_step": seq_len and int(bench.examples.lengths[bench.indices].sum()),
    }


def memory(settings: Settings, private: bool) -> dict[str, Any]:
    """Of the second step, which is the first to run beside the optimiser's state."""
    bench = Bench(replace(settings, cuda_graphs=False))  # a replay allocates nothing, and shows no operation
    model, noise = bench.network.module, bench.noise(private)
    run = bench.own(private, noise)
    forget_peak(bench.device)
    with Counter() as counter:
        run()
        counter.restart()
        with PaperFormula(model) as formula:
            run()
    state = (tensor for each in bench.step.optimizer.state.values() for tensor in each.values())
    split = {
        "weight_bytes": storage_bytes([*model.parameters(), *model.buffers(), *bench.step.frozen_copies]),
        "gradient_bytes": storage_bytes(parameter.grad for parameter in model.parameters()),
        "optimizer_bytes": storage_bytes(state),
        "noise_bytes": noise.buffers.nbytes,
        "activation_bytes": counter.transient_bytes,
    }
    flops = {"flops": counter.flops, "formula_flops": formula.flops(settings.clipping.method if private else "none")}
    return _usage(bench) | {"peak_tensor_bytes": sum(split.values())} | split | flops


def peer_memory(settings: Settings) -> dict[str, Any]:
    """Nothing is counted here, because watching a peer's operations would change which of them run in place."""
    warnings.simplefilter("ignore")
    bench = Bench(settings)
    run = bench.peer(bench.network.module)
    forget_peak(bench.device)
    run()
    run()
    return _usage(bench)


def _usage(bench: Bench) -> dict[str, Any]:
    return peak_memory(bench.device) | {"nvml_memory_bytes": gpu.process_bytes(bench.device)}


def fullness(settings: Settings) -> float:
    """The share of the memory limit that this batch takes, with or without privacy, whichever is more."""
    limit = min(safe_memory_bytes(), (settings.memory_limit_gib or math.inf) * GIB)
    bench = Bench(settings)
    indices, bench.indices = bench.indices, bench.indices[:1]
    bench.own(False)()  # makes the optimiser's state
    bench.indices = indices
    for private in {settings.clipping.method != "none", False}:
        bench.own(private)()
    if bench.device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(bench.device)
        return torch.cuda.max_memory_allocated(bench.device) / (free + torch.cuda.memory_reserved(bench.device))
    if (peak := peak_resident_bytes()) is None:
        raise UsageError("batch_size=max reads peak memory from Linux; give a number")
    if peak > limit:
        raise OutOfMemory(f"it needs more than the limit of {limit / GIB:.1f} GiB")
    return peak / limit
