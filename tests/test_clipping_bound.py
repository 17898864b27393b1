"""No example adds more than 1.001 clipping norms, however its per-token gradients cancel. Also runs on a GPU."""

from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import dpbench
from dpbench.clipping import ghost, gradients, sums
from dpbench.clipping.backward import Backward
from dpbench.clipping.rounding import NORM_ERROR, SQUARED_NORM, bound_norm, use_full_cpu_precision
from reference import METHODS, clipped_sum, loop, rows, summed

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
# Without a GPU, "tensor cores" runs the GPU's bfloat16 sum and its allowance on the CPU.
PRECISIONS = ["fp32", "tf32", "bf16", "fp16"] if DEVICE.type == "cuda" else ["fp32", "bf16", "tensor cores"]
WIDTH, OUT_WIDTH, VOCABULARY = 192, 160, 300


class Layers(nn.Module):
    """One factored form. Its loss is linear in the outputs, so `batch["g"]` is their gradient."""

    def __init__(self, form):
        super().__init__()
        self.form = form
        if form.endswith("convolution"):
            stride = 3 if form.startswith("strided") else 1
            self.layer = nn.Conv1d(
                WIDTH, OUT_WIDTH, 3, stride, groups=2 if form.startswith("grouped") else 1, bias=False
            )
        elif form in ("embedding", "tied"):
            self.layer = nn.Embedding(VOCABULARY, OUT_WIDTH)
        else:
            self.layer = nn.Linear(WIDTH, OUT_WIDTH, bias=form == "linear with bias")

    def forward(self, x, ids):
        if self.form == "strided convolution":
            return self.layer(x.repeat_interleave(3, dim=1).mT).mT
        if self.form.endswith("convolution"):
            return self.layer(torch.cat([x[:, :1], x, x[:, -1:]], dim=1).mT).mT
        if self.form == "reused":
            return torch.cat([self.layer(part) for part in x.tensor_split([1], dim=1)], dim=1)
        if self.form == "tied":  # the first token is looked up, and the others pass through the head
            one_hot = (ids[:, 1:, None] == torch.arange(VOCABULARY, device=ids.device)).to(x.dtype)
            return torch.cat([self.layer(ids[:, :1]), (one_hot @ self.layer.weight).to(x.dtype)], dim=1)
        return self.layer(ids if self.form == "embedding" else x)


FORMS = [
    *("linear", "linear with bias", "reused", "embedding", "tied"),
    *("convolution", "strided convolution", "grouped convolution"),
]


def compute_loss(model, batch):
    outputs = model(batch["x"], batch["ids"]).to(batch["g"].dtype)
    return ((outputs - outputs.detach()) * batch["g"]).sum((1, 2))


@contextmanager
def set_fp32_precision(backend, precision):
    previous, backend.fp32_precision = backend.fp32_precision, precision
    try:
        yield
    finally:
        backend.fp32_precision = previous


@contextmanager
def use_precision(precision):
    dtype = {"bf16": torch.bfloat16, "tensor cores": torch.bfloat16, "fp16": torch.float16}.get(precision)
    with (
        pytest.MonkeyPatch.context() as patch,
        torch.autocast(DEVICE.type, dtype, enabled=dtype is not None),
        set_fp32_precision(torch.backends.cuda.matmul, "tf32" if precision == "tf32" else "none"),
    ):
        if precision == "tensor cores":
            patch.setattr(gradients.Outer, "sums_in_bfloat16", property(lambda use: use.dtype == torch.bfloat16))
            patch.setattr(sums, "find_overclipped_examples", lambda terms: None)
            patch.setattr(torch, "addmm", lambda total, a, b, **_: total.add_(a.float() @ b.float()))
        yield


def make_cancelling_batch(seed, token_count, distinct_count, magnitude, residual, constant_features):
    """The first example repeats a few tokens, whose gradients cancel up to `residual`. The second is zero."""
    generator = torch.Generator().manual_seed(seed)

    def draw(*shape):
        values = torch.randn(*shape, generator=generator)
        return values[..., :1].expand(shape) if constant_features else values  # equal values round alike

    ids = torch.arange(token_count) // 4 % distinct_count
    coefficients = torch.tensor([3.0, -1.0, -1.0, -1.0]).repeat(token_count // 4)[:, None]
    output_gradients = magnitude * (coefficients * draw(distinct_count, OUT_WIDTH)[ids] + residual * draw(OUT_WIDTH))
    example = {"x": draw(distinct_count, WIDTH)[ids], "ids": ids, "g": output_gradients}
    return {name: torch.stack([tensor, torch.zeros_like(tensor)]).to(DEVICE) for name, tensor in example.items()}


def measure_contribution(model, batch, method, precision, **options):
    with use_precision(precision):
        return float(clipped_sum(model, compute_loss, batch, 1.0, method, **options)[0].double().norm())


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 2**16),
    token_count=st.sampled_from([4, 16, 64, 140]),
    distinct_count=st.sampled_from([1, 2, 5]),
    magnitude=st.sampled_from([1.0, 30.0, 1000.0]),
    residual=st.sampled_from([0, 1e-6, 1e-4, 1e-3, 1e-2, 0.1, 1]),
    constant_features=st.booleans(),
    method=st.sampled_from(METHODS),
    function=st.sampled_from(["abadi", "automatic"]),
)
def test_cancelling_gradients_stay_within_the_bound(form, precision, method, function, **shape):
    batch = make_cancelling_batch(**shape)
    assert measure_contribution(Layers(form).to(DEVICE), batch, method, precision, function=function) <= 1.001


@pytest.mark.parametrize("form", ["linear", "reused", "tied", "convolution", "strided convolution"])
def test_ghost_norms_without_the_allowance_exceed_the_bound(form, monkeypatch):
    """The inputs above can tell: each factored form fails on them once the error bounds are zero."""
    monkeypatch.setattr(ghost, "MOMENT_MARGIN", 0.0)
    monkeypatch.setattr(ghost, "bound_relative_error", lambda *_: 0.0)
    batches = (make_cancelling_batch(seed, 64, 1, 1000.0, 1e-4, False) for seed in range(12))
    assert any(measure_contribution(Layers(form).to(DEVICE), batch, "bookkeeping", "fp32") > 1.5 for batch in batches)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_rounding_of_the_scaled_operand_stays_within_the_bound(precision):
    """One token with equal features: all of them round up together, by as much as 2⁻⁸ in bfloat16."""
    contributions = []
    for seed in range(30):
        batch = make_cancelling_batch(seed, 4, 1, 100.0, 0, True)
        batch = {name: tensor[:, :1] for name, tensor in batch.items()}
        contributions.append(measure_contribution(Layers("linear").to(DEVICE), batch, "bookkeeping", precision))
    assert min(contributions) > 0.99 and max(contributions) <= 1.001


@pytest.mark.parametrize("method", METHODS)
def test_float64_operands_of_a_float32_weight_stay_within_the_bound(method):
    """The uses cancel each other, which a float32 sum of their float64 results would not survive."""

    def compute_float64_loss(model, batch):
        outputs = torch.cat([F.linear(part, model.weight.double()) for part in batch["x"].tensor_split([1], 1)], 1)
        return ((outputs - outputs.detach()) * batch["g"]).sum((1, 2))

    model = nn.Linear(WIDTH, OUT_WIDTH, bias=False, device=DEVICE)
    batch = {name: tensor.double() for name, tensor in make_cancelling_batch(0, 4, 1, 1000.0, 1e-6, False).items()}
    assert 0.1 < clipped_sum(model, compute_float64_loss, batch, 0.1, method)[0].norm() / 0.1 <= 1.001


@pytest.mark.parametrize("method", METHODS)
def test_underflow_of_one_factor_does_not_hide_a_gradient(method):
    batch = make_cancelling_batch(0, 4, 1, 1e-24, 1, False)
    batch["x"] *= 1e17
    model = Layers("linear").to(DEVICE)
    assert clipped_sum(model, compute_loss, batch, 1e-6, method)[0].double().norm() <= 1.001e-6


@pytest.mark.skipif(DEVICE.type == "cuda", reason="a GPU clips by the upper bound instead")
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("form", FORMS)
def test_cancelling_example_is_not_overclipped_beside_ordinary_ones(form, method):
    model, batch = Layers(form), make_cancelling_batch(0, 64, 1, 1000.0, 1e-3, False)
    batch = rows(batch, [1, 0, 1])
    batch["x"][::2], batch["g"][::2] = torch.randn(2, 64, WIDTH), torch.randn(2, 64, OUT_WIDTH)
    doubled = {name: tensor.double() if tensor.is_floating_point() else tensor for name, tensor in batch.items()}
    expected = loop(Layers(form).double(), compute_loss, [rows(doubled, [index]) for index in range(3)])
    found, norms = clipped_sum(model, compute_loss, batch, 1.0, method)
    torch.testing.assert_close(norms.double(), expected.norm(dim=1), rtol=1e-3, atol=0)
    assert (found - F.normalize(expected).sum(0)).norm() < 1e-3


@pytest.mark.parametrize("token_count", [1, 30, 130, 400])
@pytest.mark.parametrize("form", ["linear", "tied", "convolution"])
def test_ordinary_gradients_match_the_loop_by_ghost_norms_alone(form, token_count, monkeypatch):
    monkeypatch.setattr(sums, "find_overclipped_examples", lambda terms: None)
    token_count += form == "tied"
    batch = {
        "x": 0.5 + torch.randn(3, token_count, WIDTH, device=DEVICE),
        "ids": torch.randint(VOCABULARY, (3, token_count), device=DEVICE),
        "g": torch.randn(3, token_count, OUT_WIDTH, device=DEVICE),
    }
    model = Layers(form).to(DEVICE)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = F.normalize(loop(model, compute_loss, [rows(batch, [index]) for index in range(3)]).double()).sum(0)
    found, _ = clipped_sum(model, compute_loss, batch, 1.0, "bookkeeping")
    assert (found - expected).norm() < (1e-5 if token_count < 200 else 1e-3) * expected.norm()


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 2**16),
    token_count=st.sampled_from([4, 64, 260]),
    residual=st.sampled_from([0, 1e-4, 1e-2, 1]),
    constant_features=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_ghost_norm_error_is_within_its_bound(seed, token_count, residual, constant_features, dtype):
    batch = make_cancelling_batch(seed, token_count, 2, 1.0, residual, constant_features)
    left, right = batch["g"][:1].to(dtype), batch["x"][:1].repeat(1, 1, 8).to(dtype)
    terms, expected = ghost.compute_ghost_terms([gradients.Outer(left, right)]), left.double().mT @ right.double()
    assert (terms[SQUARED_NORM] - expected.square().sum()).abs() <= terms[NORM_ERROR]
    assert expected.norm() <= bound_norm(terms)


def test_reduced_cpu_matmul_precision_is_suspended_while_clipping(monkeypatch):
    backend, seen, add_to = torch.backends.mkldnn.matmul, [], gradients.Outer.add_to
    monkeypatch.setattr(gradients.Outer, "add_to", lambda *args: (seen.append(backend.fp32_precision), add_to(*args)))
    with set_fp32_precision(backend, "bf16"):
        batch = make_cancelling_batch(0, 4, 1, 1.0, 1, False)
        dpbench.Clipper(Layers("linear").to(DEVICE), method="ghost").accumulate(compute_loss, batch)
        assert seen == ["ieee"] and backend.fp32_precision == "bf16"


def test_inherited_cpu_matmul_precision_stays_inherited():
    with set_fp32_precision(torch.backends, "tf32"), use_full_cpu_precision():
        assert torch.backends.mkldnn.matmul.fp32_precision == "ieee"
    assert torch.backends.mkldnn.matmul.fp32_precision == "none"


def test_nondeterministic_backward_stays_within_the_bound():
    """The backward pass of indexing adds these cancelling gradients in an order that varies with the threads."""
    model, indices = nn.Linear(8, 4, device=DEVICE), torch.arange(2**16, device=DEVICE) % 4
    half = 1e7 * torch.randn(2**15, device=DEVICE)
    batch = {"x": torch.randn(3, 8, device=DEVICE), "g": torch.zeros(3, 2**16, device=DEVICE)}
    batch["g"][1] = torch.cat([half, -half])

    def compute_indexed_loss(model, batch):
        outputs = model(batch["x"])[:, indices]
        return ((outputs - outputs.detach()) * batch["g"]).sum(1)

    clipper, thread_count = dpbench.Clipper(model, method="ghost"), torch.get_num_threads()
    clipper.accumulate(compute_indexed_loss, batch | {"g": torch.ones_like(batch["g"])})
    torch.set_num_threads(2)
    try:
        for _ in range(20):
            model.zero_grad()
            clipper.accumulate(compute_indexed_loss, batch)
            assert summed(model).norm() <= 1.001
    finally:
        torch.set_num_threads(thread_count)
    assert not clipper.slow_path and not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("form", FORMS)
def test_second_pass_cannot_outgrow_the_first(form, monkeypatch):
    """The GPU's guard, against a second backward pass whose gradients are three times as large."""
    model, batch, run = Layers(form).to(DEVICE), make_cancelling_batch(0, 16, 5, 10.0, 1, False), Backward.run

    def run_amplified(backward, receive, again=False):
        if getattr(receive, "__name__", "") == "add":
            backward._losses = 3 * backward._losses
        run(backward, receive, again)

    monkeypatch.setattr(sums, "has_deterministic_backward", lambda device: False)
    monkeypatch.setattr(Backward, "run", run_amplified)
    assert 0.99 < measure_contribution(model, batch, "ghost", "fp32") <= 1.001


@pytest.mark.parametrize("method", METHODS)
def test_norm_beyond_float32_adds_zero(method):
    def compute_huge_loss(model, batch):
        outputs = F.linear(batch["x"], model.weight.double())
        return 8e43 * (outputs - outputs.detach()).sum(1)

    batch = {"x": torch.ones(2, 16, dtype=torch.float64, device=DEVICE)}
    assert not clipped_sum(nn.Linear(16, 16, False, DEVICE), compute_huge_loss, batch, 1.0, method)[0].any()


@pytest.mark.parametrize("form", ["linear", "reused", "tied", "strided convolution"])
def test_triton_moments_keep_the_bound_without_refinement(form, monkeypatch):
    """The GPU's ghost norms, in Triton's interpreter if there is no GPU."""
    pytest.importorskip("dpbench.fused")
    monkeypatch.setattr(ghost, "has_bfloat16_tensor_cores", lambda device: True)
    monkeypatch.setattr(sums, "find_overclipped_examples", lambda terms: None)
    model = Layers(form).to(DEVICE)
    ordinary, cancelling = (make_cancelling_batch(0, 64, 1, 1000.0, residual, False) for residual in (1, 1e-4))
    assert measure_contribution(model, ordinary, "bookkeeping", "fp32") == pytest.approx(1, abs=1e-4)
    assert 0 < measure_contribution(model, cancelling, "bookkeeping", "fp32") <= 1.001
