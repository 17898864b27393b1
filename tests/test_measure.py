import os
import signal
import time

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import miniatures
from dpbench import Clipper
from dpbench.errors import UsageError
from dpbench.jobs import passes
from dpbench.jobs.speed import speed
from dpbench.kernels import onednn_is_faster
from dpbench.machine import GIB
from dpbench.measure import gpu, timing
from dpbench.measure.counting import Counter
from dpbench.measure.isolation import Crashed, OutOfMemory, isolated
from dpbench.measure.largest import HEADROOM, largest_batch
from dpbench.measure.memory import forget_peak, peak_memory


def hold(size, seconds=0):
    block = np.ones(size, dtype=np.uint8)
    time.sleep(seconds)
    del block
    return peak_memory(torch.device("cpu"))["peak_memory_bytes"]


def fail(how):
    if how == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "refused":
        torch.empty(2**50)
    raise {"usage": UsageError, "over": OutOfMemory, "bug": KeyError}[how](how)


def test_a_largest_batch_that_does_not_fit_again_is_lowered(monkeypatch):
    def measure(settings, apart):
        if settings.batch_size > 85:
            raise OutOfMemory("planted")
        return settings.batch_size

    monkeypatch.setattr("dpbench.jobs.speed._own", measure)
    monkeypatch.setattr("dpbench.jobs.speed.largest_batch", lambda fullness: 100)
    assert speed(miniatures.settings("batch_size=max"), None)["metrics"] == 81


def test_a_process_inherits_no_peak():
    small = isolated("test_measure:hold", 1)
    hold(GIB)
    assert isolated("test_measure:hold", GIB // 2) - small == pytest.approx(GIB // 2, rel=0.05)
    assert isolated("test_measure:hold", 1) == pytest.approx(small, abs=GIB // 50)


def test_a_peak_before_the_steps_is_forgotten():
    before = hold(GIB // 2)
    forget_peak(torch.device("cpu"))
    assert hold(1) < before - GIB // 4


def test_a_process_is_stopped_at_the_limit():
    limit = isolated("test_measure:hold", 1) + GIB // 4
    with pytest.raises(OutOfMemory, match="more than the limit"):
        isolated("test_measure:hold", GIB, 30, limit_bytes=limit)


@pytest.mark.parametrize(
    ("how", "error"),
    [*((how, OutOfMemory) for how in ("killed", "refused", "over")), ("usage", UsageError), ("bug", Crashed)],
)
def test_failures_come_back_by_kind(how, error):
    with pytest.raises(error):
        isolated("test_measure:fail", how)


@given(fixed=st.floats(0, 0.9), capacity=st.integers(1, 10**6), bend=st.floats(0.8, 1.3))
def test_the_largest_batch_is_found_in_few_trials(fixed, capacity, bend):
    trials = []

    def fullness(size):
        trials.append(size)
        share = fixed + (HEADROOM - fixed) * (size / (capacity + 0.5)) ** bend
        if share > 1:
            raise OutOfMemory
        return share

    assert capacity / 1.05 - 1 < largest_batch(fullness) <= capacity
    assert len(trials) <= 16


def test_counts_by_hand():
    left, right = torch.ones(200, 300), torch.ones(300, 400)
    conv = torch.nn.Conv2d(4, 6, 3, groups=2)
    with Counter() as counter:
        (left @ right).relu()
    assert (counter.flops, counter.transient_bytes) == (2 * 200 * 300 * 400, 2 * 4 * 200 * 400)
    with Counter() as counter:
        conv(torch.ones(5, 4, 8, 8)).sum().backward()
    assert counter.flops == 2 * (2 * 5 * 36 * 6 * 2 * 9)


def tiny(folders, *overrides):
    return miniatures.settings(f"model={folders.gpt2}", "batch_size=3", "seq_len=9", *overrides)


def test_the_memory_split_and_the_formula(folders):
    metrics = passes.memory(tiny(folders, "mech=bitfit"), private=True)
    layers = 2 * [(48, 16), (16, 16), (64, 16), (16, 64)]
    biases = 2 * (48 + 16 + 64 + 16 + 32) + 16
    parameters = sum(p * d for p, d in layers) + biases + 5 * 16 + (400 + 128) * 16
    assert metrics["weight_bytes"] == 4 * parameters
    assert metrics["gradient_bytes"] == 4 * biases
    assert metrics["optimizer_bytes"] == 8 * biases + 4 * 13
    assert 4 * 3 * 8 * 400 < metrics["activation_bytes"] < metrics["peak_tensor_bytes"] < metrics["peak_memory_bytes"]
    expected = sum(4 * 27 * p * d + 27 * p + 3 * 3 * p for p, d in layers) + 4 * 24 * 400 * 16
    assert metrics["formula_flops"] == expected
    assert metrics["flops"] == pytest.approx(expected, rel=0.1)


def test_what_the_cpu_cannot_tell_is_none():
    assert gpu.process_bytes(torch.device("cpu")) is gpu.energy_joules(torch.device("cpu")) is None


def test_timing_warms_up_takes_turns_and_gives_the_spread(monkeypatch):
    order, seconds, clock = [], iter([99, 99, 2, 1, 3, 4, 8, 2]), [0]

    def run(name):
        order.append(name)
        clock[0] += next(seconds)

    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])
    first, second = timing.in_turns([lambda: run("a"), lambda: run("b")], torch.device("cpu"), steps=3)
    assert "".join(order) == "ababbaab"
    metrics = timing.throughput(first, 3) | timing.speed_ratio("ratio", first, second)
    assert metrics["step_samples_s"] == [2, 4, 8]
    assert [metrics[f"examples_per_s{end}"] for end in ("_min", "", "_max")] == [3 / 8, 3 / 4, 3 / 2]
    assert [metrics[f"ratio{end}"] for end in ("_min", "", "_max")] == [0.25, 0.5, 0.75]


def test_real_lengths_need_no_tokenizer_on_disk(folders, monkeypatch):
    settings = miniatures.settings("model=gpt2", "model.source=nobody/nothing", "task=e2e", f"data_dir={folders.data}")
    settings.model.shape |= {"n_layer": 1, "n_embd": 12, "vocab_size": 9}
    bench = passes.Bench(settings)
    assert bench.workload.reader.name_or_path == "word count"
    assert set(bench.examples.lengths) == {7 + 1 + 5 + 1}


def test_the_first_call_holds_no_more_than_the_later_ones():
    model = torch.nn.Sequential(*(layer for _ in range(8) for layer in (torch.nn.Linear(8, 8), torch.nn.Tanh())))
    clipper, batch, peaks = Clipper(model), {"x": torch.randn(2, 2000, 8)}, []
    onednn_is_faster()  # its one measurement has tensors of its own
    for _ in range(2):
        with Counter() as counter:
            clipper.accumulate(lambda model, batch: model(batch["x"]).square().mean((1, 2)), batch)
        peaks.append(counter.transient_bytes)
    assert peaks[0] < 1.25 * peaks[1]
