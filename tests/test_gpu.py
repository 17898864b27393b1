"""The CUDA path. These need no network: `pytest --noconftest tests/test_gpu.py`."""

from copy import deepcopy

import numpy as np
import pytest
import torch
import transformers

import dpbench
from dpbench.measure import gpu
from dpbench.noise.streams import Noise
from dpbench.noise.variates import draw_gaussian
from dpbench.settings import TaskSettings
from dpbench.tasks.examples import MicroBatcher, Tensors
from dpbench.tasks.generation import Generation
from dpbench.training.step import Step
from reference import METHODS, assert_exact, clipped_sum, loop, summed
from test_architectures import DECODER, IMAGE, SMALL, class_loss, inputs_for, text_loss

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = torch.device("cuda", 0)
MODELS = {
    "gpt2": ("CausalLM", SMALL),
    "llama": ("CausalLM", DECODER),
    "roberta": ("MaskedLM", SMALL),
    "vit": ("ImageClassification", SMALL | IMAGE),
    "resnet": ("ImageClassification", {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}),
}


def prepared(name):
    torch.manual_seed(0)
    kind, shape = MODELS[name]
    model = getattr(transformers, f"AutoModelFor{kind}").from_config(transformers.AutoConfig.for_model(name, **shape))
    batch = {key: tensor.to(DEVICE) for key, tensor in inputs_for(kind).items()}
    return model.to(DEVICE).eval(), class_loss if "x" in batch else text_loss, batch


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", MODELS)
def test_exact_in_fp32_and_close_in_bf16(name, method):
    model, loss_fn, batch = prepared(name)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_exact(model, loss_fn, batch, method, tolerance=1e-3)
    expected, _ = clipped_sum(model, loss_fn, batch, 0.01, method)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        found, norms = clipped_sum(model, loss_fn, batch, 0.01, method)
    assert norms.dtype == torch.float32
    assert (found - expected).norm() < 0.2 * expected.norm()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", MODELS)
def test_in_bf16_one_example_adds_at_most_the_norm_and_a_broken_one_nothing(name, method):
    model, loss_fn, batch = prepared(name)

    def weighted(model, batch):
        return loss_fn(model, batch) * batch["weight"]

    with torch.autocast(DEVICE.type, torch.bfloat16):
        count = len(next(iter(batch.values())))
        weights = torch.eye(count, device=DEVICE)[0]
        alone, _ = clipped_sum(model, weighted, batch | {"weight": weights}, 0.001, method)
        weights[1] = torch.nan
        beside, _ = clipped_sum(model, weighted, batch | {"weight": weights}, 0.001, method)
    assert 0.00097 < alone.norm() <= 0.001 * 1.001
    assert (beside - alone).norm() < 0.00002


def language_model(name="gpt2"):
    model, *_ = prepared(name)
    model.config.use_cache = False
    task = Generation(TaskSettings(), None, model.config.vocab_size, 0, 20)
    rng = np.random.default_rng(0)
    return model, task, task.invent(rng.integers(3, 20, size=60).tolist(), rng)


def take_steps(model, loss_fn, examples, batches, graphs, precision="fp32", secret=b"key"):
    """The gradient of each step, without noise."""
    model = deepcopy(model)
    step = Step(model, loss_fn, torch.optim.SGD(model.parameters(), 1.0), precision, 400, graphs)
    plan = dpbench.plan(examples=60, batch_size=20, steps=len(batches), noise="none")
    noise, clipper, gradients = Noise(plan, dpbench.Key(secret)), dpbench.Clipper(model, 0.5), []
    for number, indices in enumerate(batches):
        step(noise, number, clipper, examples, indices)
        gradients.append(summed(model))
    return torch.stack(gradients), step.replays


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_replayed_step_is_the_loop_s_whatever_its_fillers(name):
    model, task, examples = language_model(name)
    batcher, indices = MicroBatcher(DEVICE), np.arange(37)
    singles = loop(model, task.stock_loss, [batcher.serve(examples, indices[[each]]) for each in indices])
    expected = (0.5 / singles.norm(dim=1)).clamp(max=1) @ singles / 20
    (found,), replays = take_steps(model, task.loss, examples, [indices], graphs=True)
    assert replays.refusal is None
    assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.05)])
def test_replays_follow_the_data_and_the_weights(precision, tolerance):
    model, task, examples = language_model()
    batches = [np.arange(19), np.arange(19, 38), np.arange(19), np.arange(1), np.arange(60), np.arange(19)]
    (found, replays), (expected, _) = (
        take_steps(model, task.loss, examples, batches, graphs, precision) for graphs in (True, False)
    )
    assert replays.refusal is None
    assert ((found - expected).norm(dim=1) < tolerance * expected.norm(dim=1)).all()
    assert (found[0] - found[-1]).norm() > 3 * tolerance * found[0].norm()


def test_graphs_are_discarded_together_at_the_limit(monkeypatch):
    monkeypatch.setattr("dpbench.training.replays.MOST_GRAPHS", 2)
    model, task, examples = language_model()
    batches = [np.arange(count) for count in (2, 3, 4, 2, 5, 3)]
    (found, replays), (expected, _) = (take_steps(model, task.loss, examples, batches, mode) for mode in (True, False))
    assert replays.refusal is None
    assert ((found - expected).norm(dim=1) < 1e-4 * expected.norm(dim=1)).all()


@pytest.mark.parametrize("method", ["auto", "ghost"])
def test_bf16_works_without_bfloat16_tensor_cores(method, monkeypatch):
    """As below compute capability 8.0, where a matrix multiplication has no `out_dtype`."""
    model, loss_fn, batch = prepared("gpt2")
    with torch.autocast(DEVICE.type, torch.bfloat16):
        expected, _ = clipped_sum(model, loss_fn, batch, 0.01, method)
        for module in ("gradients", "ghost"):
            monkeypatch.setattr(f"dpbench.clipping.{module}.has_bfloat16_tensor_cores", lambda device: False)
        found, _ = clipped_sum(model, loss_fn, batch, 0.01, method)
    assert 0 < (found - expected).norm() < 0.03 * expected.norm()


def test_dropout_in_a_replay_follows_the_key_and_the_step():
    model = torch.nn.Linear(500, 1, bias=False).to(DEVICE)
    examples = Tensors({"x": torch.ones(60, 500)}, 1)

    def loss_fn(model, batch):
        return model(torch.nn.functional.dropout(batch["x"]))[:, 0]

    runs = [take_steps(model, loss_fn, examples, [np.arange(1)] * 2, True, secret=key) for key in (b"a", b"a", b"b")]
    first, again, other = (gradients != 0 for gradients, _ in runs)
    assert runs[0][1].refusal is None and torch.equal(first, again)
    for unlike in (first[0] != first[1], first != other):
        assert 0.4 < unlike.float().mean() < 0.6


def test_a_pass_that_cannot_be_recorded_runs_as_usual():
    model, task, examples = language_model()

    def reads_a_value(model, batch):
        return task.loss(model, batch) * float(torch.ones(1, device=DEVICE))

    found, replays = take_steps(model, reads_a_value, examples, [np.arange(19)] * 2, graphs=True)
    expected, _ = take_steps(model, task.loss, examples, [np.arange(19)] * 2, graphs=False)
    assert replays.refusal
    assert (found - expected).norm() < 1e-4 * expected.norm()


def test_a_numpy_draw_is_not_frozen_into_a_graph():
    model, task, examples = language_model()

    def compute_randomized_loss(model, batch):
        return task.loss(model, batch) * (1 + 1e-6 * np.random.rand())

    assert "random numbers" in take_steps(model, compute_randomized_loss, examples, [np.arange(19)], True)[1].refusal


def test_noise_follows_its_key():
    draws = torch.empty(3, 10**6, device=DEVICE)
    for row, secret in zip(draws, (b"one", b"one", b"two")):
        draw_gaussian(row, 2.0, dpbench.Key(secret))
    assert torch.equal(draws[0], draws[1]) and draws[1:].corrcoef()[0, 1].abs() < 0.005
    assert draws[0].std().item() == pytest.approx(2, rel=0.005)


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("kind", ["gaussian", "bsr", "bisr", "blt", "lmo"])
def test_a_step_never_makes_the_host_wait(kind, graphs):
    model, loss_fn, batch = prepared("vit")
    step = Step(model, loss_fn, torch.optim.AdamW(model.parameters(), fused=True), "bf16", cuda_graphs=graphs)
    examples = Tensors({name: tensor.cpu() for name, tensor in batch.items()}, 1)
    plan = dpbench.plan(examples=8, batch_size=4, steps=4, noise_multiplier=1, noise=kind, bands=2)
    noise, clipper = Noise(plan, dpbench.Key()), dpbench.Clipper(model)
    step(noise, 0, clipper, examples, np.arange(4))
    before = model.classifier.weight.clone()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(noise, 1, clipper, examples, np.arange(4))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch.equal(before, model.classifier.weight)


def test_nvml_counts_this_process():
    pytest.importorskip("pynvml")
    held = torch.ones(2**28, device=DEVICE)
    if (used := gpu.process_bytes(DEVICE)) is None:
        pytest.skip("NVML does not know this process, as in most containers")
    assert used >= held.nbytes
