"""Small models that have tripped DP libraries, and generated ones, against the loop."""

import random
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import dpbench
from dpbench.clipping.clipper import SlowPathWarning
from dpbench.clipping.gradients import precise_product
from dpbench.clipping.norms import squared_norms
from dpbench.measure.counting import Counter
from reference import METHODS, assert_exact, clipped_sum, loop, rows, summed

N = 4  # examples, positions and features alike, so that no axis can be told by its size


class Toy(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.f, self.g, self.norm = nn.Linear(N, N), nn.Linear(N, N), nn.LayerNorm(N)
        self.table, self.places = nn.Embedding(N, N, padding_idx=0), nn.Embedding(N, N)
        self.vector, self.matrix = nn.Parameter(torch.randn(N)), nn.Parameter(torch.randn(N, N))
        self.attention = nn.MultiheadAttention(N, 2)
        self.gru = nn.GRU(N, N, batch_first=True)
        self.double()

    def forward(self, x, ids):
        return self.function(self, x, ids)


def toy_loss(model, batch):
    return model(batch["x"], batch["ids"]).flatten(1).sin().sum(1)


def toy_batch():
    ids = torch.tensor([[0, 3, 3, 1], [2, 2, 2, 2], [1, 0, 0, 3], [3, 1, 2, 0]])
    return {"x": torch.randn(N, N, N, dtype=torch.float64), "ids": ids}


def in_place(m, x, ids):
    hidden = F.relu(m.f(x), inplace=True) * 2
    hidden += m.g(x)
    hidden += m.vector
    return hidden


ACTIVATIONS = "relu6 leaky_relu elu celu selu softplus hardsigmoid hardswish mish silu gelu logsigmoid softsign"


def ignored_by_a_mask(m, x, ids):
    labels = ids.clone()
    labels[ids == 0] = -100
    return F.cross_entropy(m.f(x), labels, reduction="none", label_smoothing=0.1)


def routed(m, x, ids):
    flat, out = x.flatten(0, 1), torch.zeros_like(x).flatten(0, 1)
    for expert, chosen in ((m.f, ids.flatten() < 2), (m.g, ids.flatten() >= 2)):
        out = out.index_add(0, chosen.nonzero()[:, 0], expert(flat[chosen]))
    return out.view_as(x)


def sorted_and_restored(m, x, ids):
    order = x[:, 0, 0].argsort()
    return m.f(x[order])[order.argsort()]


def written_into_zeros(m, x, ids):
    out = torch.zeros(len(x), N + 1, N, dtype=x.dtype)
    out[:, 1:] = m.f(x)
    return m.g(out)


def hooked(m, x, ids):
    hidden = m.f(x)
    hidden.register_hook(lambda grad: grad / grad.norm())
    return hidden


class Reentrant(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer):
        ctx.x, ctx.layer = x.detach().requires_grad_(), layer
        return layer(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            ctx.layer(ctx.x).backward(grad)
        return ctx.x.grad, None


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight, (grad * x).sum((0, 1))


FAST = {
    "tied weights": lambda m, x, ids: F.linear(m.f(m.table(ids)), m.table.weight),
    "weight used as a matrix": lambda m, x, ids: m.f(x) @ m.f.weight + x @ m.matrix.T,
    "weight on the left": lambda m, x, ids: (m.matrix @ x[:, 0].T).T,
    "module called twice": lambda m, x, ids: m.f(m.f(x).tanh()),
    "positions [1, T]": lambda m, x, ids: x + m.places(torch.arange(N)[None]),
    "positions [T]": lambda m, x, ids: x + m.places(torch.arange(N)),
    "positions expanded": lambda m, x, ids: x + m.places(torch.arange(N).expand(len(x), N)),
    "positions through a layer": lambda m, x, ids: x * m.f(m.places.weight[:N]),
    "tokens folded": lambda m, x, ids: m.f(x.reshape(-1, N)).view_as(x),
    "time first": lambda m, x, ids: m.norm(m.f(x.transpose(0, 1))).transpose(0, 1),
    "time first, folded": lambda m, x, ids: m.f(x.transpose(0, 1).reshape(-1, N)).view(N, -1, N).transpose(0, 1),
    "padding row and repeats": lambda m, x, ids: m.table(ids) * x,
    "own RMSNorm": lambda m, x, ids: (1 + m.vector) * x * x.square().mean(-1, keepdim=True).rsqrt(),
    "torch's RMSNorm": lambda m, x, ids: F.rms_norm(m.f(x), (N,), m.vector),
    "class token": lambda m, x, ids: m.f(torch.cat([m.vector.expand(len(x), 1, N), x], 1)).cumsum(1),
    "repeated class token": lambda m, x, ids: torch.cat([x, m.vector.repeat(len(x), 1, 1)], 1).cumsum(1),
    "subtracted": lambda m, x, ids: (m.vector - x) * torch.sub(x, m.matrix, alpha=3),
    "scaled product": lambda m, x, ids: torch.addmm(m.vector, x[:, 0], m.matrix, beta=2, alpha=3),
    "penalty on the weights": lambda m, x, ids: m.f(x) + m.f.weight.square().sum(),
    "last position": lambda m, x, ids: m.g(m.f(x)[torch.arange(len(x)), ids[:, 0]]),
    "einsum": lambda m, x, ids: torch.einsum("btd,pd->bpt", x, m.matrix),
    "einsum, weight first": lambda m, x, ids: torch.einsum("pd,btd->bpt", m.matrix, x),
    "a weight for each position": lambda m, x, ids: torch.einsum("btd,td->bt", x, m.matrix),
    "stacked views": lambda m, x, ids: m.f(torch.stack([x, x.flip(1)])).sum(0),
    "attention": lambda m, x, ids: m.attention(*[x.transpose(0, 1)] * 3)[0].transpose(0, 1),
    "in place": in_place,
    "ignored by a mask": ignored_by_a_mask,
    "activations": lambda m, x, ids: sum(getattr(F, name)(m.f(x)) for name in ACTIVATIONS.split()),
    "mask token": lambda m, x, ids: torch.where(ids[..., None] > 1, m.vector, x).where(x > 0, m.matrix),
    "a copy for each example": lambda m, x, ids: x @ (m.matrix + torch.ones(len(x), N, N)).tanh(),
    "two precisions": lambda m, x, ids: m.f(x) + 0 * F.linear(x.float(), m.f.weight.float()),
    "kept for logging": lambda m, x, ids: setattr(m, "last", m.f(x)) or m.last,
    "written into zeros": written_into_zeros,
    "result left unused": lambda m, x, ids: (m.g(x), m.f(x).detach(), m.f(x))[2],
}
SLOW = {
    "recurrence": lambda m, x, ids: m.gru(x)[0],
    "listed": lambda m, x, ids: m.f(x) * (len(ids.tolist()) > 0),
    "asserted": lambda m, x, ids: m.f(x) * bool((ids >= 0).all()),
    "gradient hook": hooked,
    "own reentrant function": lambda m, x, ids: Reentrant.apply(m.g(x), m.f),
    "sparse table": lambda m, x, ids: x + 2 * F.embedding(torch.arange(N), m.matrix, sparse=True),
    "routed to experts": routed,
    "sorted and restored": sorted_and_restored,
    "reversed and restored": lambda m, x, ids: m.f(x.flip(0)).flip(0),
    "two copies in one batch": lambda m, x, ids: sum(m.f(torch.cat([x, 2 * x])).chunk(2)),
    "no rule": lambda m, x, ids: x / m.vector,
    "own autograd function": lambda m, x, ids: Scale.apply(x, m.vector),
    "one use of two without a rule": lambda m, x, ids: m.f(x) ** 2 + torch.maximum(x, m.f.bias),
    "product in place": lambda m, x, ids: m.f(x).mul_(m.vector),
    "number read out": lambda m, x, ids: m.f(x)[:, : int(ids.max().clamp(min=3))],
    "counted lookups": lambda m, x, ids: F.embedding(ids, m.matrix, scale_grad_by_freq=True) * x,
}
MIXING = {
    "kept in a list": lambda m, x, ids: (m.f(x - vars(m).get("last", [0])[0]), setattr(m, "last", [x[0]]))[0],
    "through NumPy": lambda m, x, ids: m.f(x - float(x.numpy().mean())),
    "through a branch": lambda m, x, ids: m.f(x / 9 if ids.min() == 0 else x),
    "through a list": lambda m, x, ids: m.f(x)[:, : max(ids[:, 0].tolist()) + 1],
    "through a shape": lambda m, x, ids: m.f(x)[:, : len(ids.unique())],
    "kept from an earlier batch": lambda m, x, ids: (m.f(x - vars(m).get("last", 0)), setattr(m, "last", x[0]))[0],
    "mean over the batch": lambda m, x, ids: m.f(x - x.mean(0)),
    "softmax over the batch": lambda m, x, ids: m.f(x).softmax(0),
    "divided by all tokens": lambda m, x, ids: m.f(x) / (ids > 0).sum(),
    "divided by a number read out": lambda m, x, ids: m.f(x) / (ids > 0).sum().item(),
    "the neighbour's row": lambda m, x, ids: m.f(x) + x.roll(1, 0),
    "the first example's row": lambda m, x, ids: m.f(x) + x[0],
    "transposed onto itself": lambda m, x, ids: m.f(x) + x.sum(2) @ x.sum(2).T,
    "functional batch norm": lambda m, x, ids: F.batch_norm(m.f(x), None, None, training=True),
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", FAST | SLOW)
def test_exact(name, method):
    assert_exact(Toy((FAST | SLOW)[name]), toy_loss, toy_batch(), method, slow=name in SLOW)


@pytest.mark.filterwarnings("ignore::dpbench.clipping.clipper.SlowPathWarning")
@pytest.mark.parametrize("name", MIXING)
def test_mixing_is_refused_by_name_before_any_sum(name):
    model = Toy(MIXING[name])
    clipper = dpbench.Clipper(model)
    for _ in range(2):
        with pytest.raises(dpbench.UsageError, match=r"examples mix .*Toy|Toy.* examples mix"):
            clipper.accumulate(toy_loss, toy_batch())
    assert not summed(model).any()


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x, ids: m.f(F.dropout(x, 0.1, m.training) + torch.arange(9.0)[: len(x), None, None]),
        lambda m, x, ids: m.f(x) / len(x),
        lambda m, x, ids: m.f(x + torch.randn_like(x) + torch.randn(x.shape)) / len(x),
        lambda m, x, ids: (out := m.f(x + 9 * torch.arange(len(x))[:, None, None])) - out.detach(),
    ],
)
def test_a_dependence_on_the_place_in_the_batch_or_its_size_is_refused(function):
    with pytest.raises(dpbench.UsageError, match="batch's size or on an example's place"):
        dpbench.Clipper(Toy(function)).accumulate(toy_loss, toy_batch())


def test_bf16_does_not_hide_a_dependence_on_the_place():
    def loss_fn(model, batch):
        return squares(model, {"x": batch["x"] + 0.2 * torch.arange(len(batch["x"]))[:, None]})

    with torch.autocast("cpu", torch.bfloat16), pytest.raises(dpbench.UsageError, match="examples mix"):
        dpbench.Clipper(nn.Linear(9, 9)).accumulate(loss_fn, {"x": 2 + torch.randn(4, 9)})


def test_each_loss_function_is_vetted_once():
    calls, clipper, batch = [], dpbench.Clipper(nn.Linear(3, 3)), {"x": torch.randn(4, 3)}

    def loss_fn(model, batch, mean):
        calls.append(mean)
        return squares(model, batch) / (len(batch["x"]) if mean else 1)

    clipper.accumulate(partial(loss_fn, mean=False), batch)
    calls.clear()
    clipper.accumulate(partial(loss_fn, mean=False), batch)
    assert len(calls) == 1
    with pytest.raises(dpbench.UsageError, match="examples mix"):
        clipper.accumulate(partial(loss_fn, mean=True), batch)


@pytest.mark.parametrize(("draw", "slow"), [(torch.randn_like, False), (lambda x: random.random(), True)])
def test_a_random_loss_is_not_taken_for_mixing(draw, slow):
    model = Toy(lambda m, x, ids: m.f(x + draw(x)))
    assert 0 < clipped_sum(model, toy_loss, toy_batch(), 1.0, slow=slow)[0].norm() <= N


def test_a_frozen_encoder_with_a_padding_mask():
    layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0, batch_first=True)
    model = nn.Sequential(nn.TransformerEncoder(layer, 1).requires_grad_(False), nn.Linear(8, 2))
    batch = {"x": torch.randn(3, 4, 8), "pad": torch.arange(4) >= torch.tensor([4, 2, 3])[:, None]}

    def loss_fn(model, batch):
        return squares(model[1], {"x": model[0](batch["x"], src_key_padding_mask=batch["pad"]).mean(1)})

    assert_exact(model, loss_fn, batch, "auto", slow=None, tolerance=1e-4)


def test_a_wide_kernel_needs_no_gram_matrix_of_pixels():
    with Counter() as counter:
        clipped_sum(nn.Conv2d(1, 100, (5, 64)), squares, {"x": torch.randn(2, 1, 32, 64)}, 1.0)
    assert counter.transient_bytes < 4 * 2048**2 / 8


def test_a_hook_on_a_module_is_honoured():
    model = Toy(lambda m, x, ids: m.g(m.f(x)))
    model.g.register_full_backward_hook(lambda _, inputs, outputs: (inputs[0] / inputs[0].norm(),))
    assert_exact(model, toy_loss, toy_batch(), "auto", slow=True)


def test_a_branch_that_only_a_later_batch_takes_stops_nothing_and_mixes_nothing():
    model, batch = Toy(lambda m, x, ids: m.f(x - x.mean(0) / 2 if x.max() > 20 else x)), toy_batch()
    clipper = dpbench.Clipper(model, 1e9)
    with pytest.warns(SlowPathWarning):
        clipper.accumulate(toy_loss, batch)
    batch["x"][1, 0, 0] = 30
    expected = loop(model, toy_loss, [rows(batch, [index]) for index in range(N)]).sum(0)
    clipper.accumulate(toy_loss, batch)
    torch.testing.assert_close(summed(model), expected)


def test_a_hook_on_a_parameter_is_honoured():
    model = Toy(FAST["module called twice"])
    model.f.weight.register_hook(lambda grad: None if grad is None else grad.tril())
    assert_exact(model, toy_loss, toy_batch(), "auto", slow=True)


def test_checkpointing_recomputes_the_same_dropout():
    def block(m, x):
        return m.f(F.dropout(x)) * m.vector.tanh()

    model, batch, sums = Toy(None), toy_batch(), []
    for wrap in (lambda *args: args[0](*args[1:]), partial(checkpoint, use_reentrant=False)):
        model.function = lambda m, x, ids, wrap=wrap: wrap(block, m, m.g(x))
        model.zero_grad()
        dpbench.Clipper(model).accumulate(toy_loss, batch, key=dpbench.Key(b"test"))
        sums.append(summed(model))
    torch.testing.assert_close(*sums)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("layer", [nn.Linear(64, 64), nn.Conv1d(64, 64, 1)])
def test_bf16_does_not_round_the_sum(layer, method):
    """The gradients point one way, so the sum is 1000 C and its rounding to 8 bits would be several C."""
    x = 1 + 0.3 * torch.randn(1024, 64, *layer.weight.shape[2:])

    def total(x):
        with torch.autocast("cpu", torch.bfloat16):
            return clipped_sum(layer, lambda m, b: m(b["x"]).float().flatten(1).sum(1), {"x": x}, 1.0, method)[0]

    assert (total(x) - total(x[1:])).norm() == pytest.approx(1, abs=2e-3)


def test_the_slow_path_names_its_parameters():
    with pytest.warns(SlowPathWarning, match="no fast rule covers vector$"):
        dpbench.Clipper(Toy(lambda m, x, ids: m.f(x) / m.vector)).accumulate(toy_loss, toy_batch())


def squares(model, batch):
    return model(batch["x"]).flatten(1).square().sum(1)


@pytest.mark.parametrize("examples", [1, 3])
def test_batch_norm_in_training_mode_is_refused(examples):
    model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2))
    with pytest.raises(dpbench.UsageError, match=r"1 \(BatchNorm1d\) mixes"):
        dpbench.Clipper(model).accumulate(squares, {"x": torch.randn(examples, 2, 3)})
    assert not model[1].running_mean.any()


@pytest.mark.parametrize("examples", [1, 3])
def test_running_statistics_of_the_examples_are_refused(examples):
    model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.InstanceNorm1d(2, track_running_stats=True))
    with pytest.raises(dpbench.UsageError, match=r"InstanceNorm1d.* running statistics"):
        dpbench.Clipper(model).accumulate(squares, {"x": torch.randn(examples, 2, 3)})


@pytest.mark.parametrize("examples", [1, 3])
def test_a_buffer_that_remembers_the_examples_is_refused(examples):
    model = nn.Linear(2, 2)
    model.register_buffer("seen", torch.zeros(2))
    model.register_forward_pre_hook(lambda module, inputs: inputs[0] + 0 * module.seen.add_(inputs[0].sum(0)))
    with pytest.raises(dpbench.UsageError, match="writes into seen"):
        dpbench.Clipper(model).accumulate(squares, {"x": torch.randn(examples, 2)})


@given(
    method=st.sampled_from(METHODS),
    dims=st.integers(1, 3),
    kernel=st.sampled_from([1, 2, 3, 3, 5]),
    stride=st.integers(1, 2),
    dilation=st.integers(1, 2),
    padding=st.integers(0, 2),
    mode=st.sampled_from(["zeros", "circular", "reflect", "transposed"]),
    groups=st.sampled_from([1, 2, 4]),
    channels_last=st.booleans(),
)
def test_convolutions(method, dims, kernel, stride, dilation, padding, mode, groups, channels_last):
    torch.manual_seed(0)
    kind = getattr(nn, f"Conv{'Transpose' * (mode == 'transposed')}{dims}d")
    options = {"padding_mode": mode.replace("transposed", "zeros"), "dilation": dilation, "groups": groups}
    model = nn.Sequential(kind(4, 8, kernel, stride, padding, **options), nn.GroupNorm(2, 8)).double()
    x = torch.randn(3, 4, *[10, 9, 9][:dims], dtype=torch.float64)
    if channels_last and dims == 2:
        model, x = model.to(memory_format=torch.channels_last), x.contiguous(memory_format=torch.channels_last)
    assert_exact(model, lambda m, b: m(b["x"]).flatten(1).sin().sum(1), {"x": x}, method, slow=None)


@pytest.mark.parametrize("method", METHODS)
def test_a_convolution_used_twice_on_several_views(method):
    def loss_fn(model, batch):
        hidden = model(batch["x"].flatten(0, 1))
        return model(hidden.tanh()).sin().view(len(batch["x"]), -1).sum(1)

    model = nn.Conv2d(2, 2, (3, 2), padding=(1, 0), dilation=(1, 2)).double()
    assert_exact(model, loss_fn, {"x": torch.randn(3, 2, 2, 4, 7, dtype=torch.float64)}, method)


STAGES = {
    "linear": lambda m, x: m.f(x),
    "other": lambda m, x: m.g(x),
    "tied": lambda m, x: x @ m.f.weight,
    "norm": lambda m, x: m.norm(x),
    "gain": lambda m, x: x * m.vector,
    "offset": lambda m, x: x + m.matrix,
    "tanh": lambda m, x: x.tanh(),
    "swap": lambda m, x: x.transpose(1, 2),
    "softmax": lambda m, x: x.softmax(1),
    "square": lambda m, x: x @ x.mT / N,
    "time first": lambda m, x: m.g(x.permute(2, 0, 1).contiguous()).permute(1, 2, 0),
    "halves": lambda m, x: torch.cat(x.chunk(2, 1)[::-1], 1),
}


@given(
    stages=st.lists(st.sampled_from(list(STAGES)), max_size=6),
    method=st.sampled_from(METHODS),
    frozen=st.sets(st.sampled_from(["f.weight", "f.bias", "g.weight", "norm.weight", "norm.bias", "vector"])),
    examples=st.integers(2, 5),
)
def test_generated_models(stages, method, frozen, examples):
    def function(m, x, ids):
        for stage in ["other", *stages]:
            x = STAGES[stage](m, x)
        return x

    torch.manual_seed(0)
    model = Toy(function)
    for name in frozen:
        model.get_parameter(name).requires_grad_(False)
    batch = {"x": torch.randn(examples, N, N, dtype=torch.float64), "ids": torch.zeros(examples)}
    assert_exact(model, toy_loss, batch, method, tolerance=1e-6)


def test_bias_norm_on_a_sequence():
    model, v = nn.Linear(2, 2), torch.tensor([3.0, 4.0])
    model.weight.requires_grad_(False)
    _, norms = clipped_sum(model, lambda m, b: (m(b["x"]) * v).sum((1, 2)), {"x": torch.randn(3, 2, 2)}, 1.0)
    assert norms.tolist() == [10, 10, 10]


@pytest.mark.parametrize("method", METHODS)
def test_automatic_clipping(method):
    model, batch = Toy(FAST["tied weights"]), toy_batch()
    gradients = loop(model, toy_loss, [rows(batch, [index]) for index in range(N)])
    found, _ = clipped_sum(model, toy_loss, batch, 0.3, method, function="automatic")
    torch.testing.assert_close(found, (0.3 / (gradients.norm(dim=1) + 0.01)) @ gradients)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("slow", [False, True])
def test_per_layer_clipping_keeps_the_whole_within_the_norm(method, slow):
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2), nn.LayerNorm(2, eps=1)).double()
    batch = {"x": torch.randn(4, 3, dtype=torch.float64)}

    def loss_fn(model, batch):
        return (
            squares(model, rows(batch, torch.arange(len(batch["x"])).flip(0))).flip(0)
            if slow
            else squares(model, batch)
        )

    gradients = loop(model, loss_fn, [rows(batch, [index]) for index in range(4)])
    layers = gradients.split([20, 12, 4], dim=1)
    clipped = torch.cat([each * (0.3 / 3**0.5 / each.norm(dim=1, keepdim=True)).clamp(max=1) for each in layers], 1)
    found, norms = clipped_sum(model, loss_fn, batch, 0.3, method, slow, per_layer=True)
    torch.testing.assert_close(found, clipped.sum(0))
    torch.testing.assert_close(norms, gradients.norm(dim=1))
    assert clipped.norm(dim=1).max() <= 0.3 * (1 + 1e-12) < gradients.norm(dim=1).max()


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", ["module called twice", "padding row and repeats", "attention", "no rule"])
def test_a_bad_example_adds_nothing(name, method, bad):
    model, batch = Toy((FAST | SLOW)[name]), toy_batch()
    expected, _ = clipped_sum(model, toy_loss, rows(batch, [0, 1, 3]), 0.5, method, slow=None)
    batch["x"][2, 0, 1] = bad
    found, norms = clipped_sum(model, toy_loss, batch, 0.5, method, slow=None)
    torch.testing.assert_close(found, expected)
    assert norms.isfinite().tolist() == [True, True, False, True]


@pytest.mark.parametrize("shape", [(3, 5), (2, 3, 5), (90, 700), (4, 90, 700)])
def test_bf16_products_keep_16_bits(shape):
    left = (1 + torch.randn(shape)).bfloat16()
    exact = left.double() @ left.double().mT
    assert (precise_product(left, left.mT) - exact).norm() < 2**-16 * exact.norm()


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_cancelling_terms_cannot_hide_a_gradient(method, bf16):
    model = nn.Linear(64, 64, bias=False)
    large, signs = (300 if bf16 else 1e4) * torch.randn(8, 1, 64), torch.tensor([1.0, -1.0])[:, None]
    x = torch.cat([large + torch.randn(8, 1, 64), large], 1)

    def loss_fn(model, batch):
        out = model(batch["x"])
        return ((out - out.detach()) * signs).sum((1, 2))

    for index in range(8):
        batch = {"x": torch.stack([x[index], torch.zeros(2, 64)])}
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            found, _ = clipped_sum(model, loss_fn, batch, 1.0, method)
        assert found.norm() < 1.01


def test_long_norms_do_not_come_out_small():
    values = torch.full((1, 2**24 + 5), 0.1)
    assert squared_norms(values).item() == pytest.approx(values.double().square().sum().item(), rel=1e-5)


def test_sums_add_up_over_calls_and_an_empty_batch_adds_zero():
    model, batch = Toy(FAST["tied weights"]), toy_batch()
    expected, _ = clipped_sum(model, toy_loss, batch, 0.5)
    model.zero_grad()
    clipper = dpbench.Clipper(model, 0.5)
    sizes = [len(clipper.accumulate(toy_loss, rows(batch, part))) for part in (slice(0), slice(1), slice(1, 4))]
    assert sizes == [0, 1, 3]
    torch.testing.assert_close(summed(model), expected)


@pytest.mark.parametrize("shape", [(N, 1), (), (N * N,)])
def test_a_loss_of_another_shape_is_refused(shape):
    def loss_fn(model, batch):
        return model(**batch).reshape(*shape, -1).sum(-1)

    with pytest.raises(dpbench.UsageError, match=r"one loss per example, of shape \[4\]"):
        dpbench.Clipper(Toy(FAST["tokens folded"])).accumulate(loss_fn, toy_batch())


@pytest.mark.parametrize(
    ("options", "message"),
    [({"max_norm": 0}, "max_norm"), ({"max_norm": float("nan")}, "max_norm"), ({"method": "gost"}, "mean 'ghost'")],
)
def test_bad_arguments(options, message):
    with pytest.raises(dpbench.UsageError, match=message):
        dpbench.Clipper(nn.Linear(2, 2), **options)


def test_evaluation_in_between_holds_nothing_and_changes_nothing():
    model, batch = Toy(FAST["module called twice"]), toy_batch()
    clipper = dpbench.Clipper(model, 0.5)
    clipper.accumulate(toy_loss, batch)
    first = summed(model)
    with torch.no_grad():
        held_out = toy_batch()
        watched = [weakref.ref(held_out["x"]), weakref.ref(model(**held_out))]
    del held_out
    assert [reference() for reference in watched] == [None, None]
    clipper.accumulate(toy_loss, batch)
    torch.testing.assert_close(summed(model), 2 * first)


def costs(method, positions=8, weights=True):
    model = nn.Sequential(*[nn.Linear(64, 64) for _ in range(12)])
    for layer in model:
        layer.weight.requires_grad_(weights)
    batch, clipper = {"x": torch.randn(16, positions, 64)}, dpbench.Clipper(model, method=method)
    clipper.accumulate(squares, batch)
    with Counter() as counter:
        clipper.accumulate(squares, batch)
    return counter.flops / (2 * 16 * positions * 64 * 64), counter.transient_bytes / batch["x"].nbytes


def test_the_methods_really_differ_in_cost():
    """In products of one layer's size: 12 forward, 11 for each backward pass, 12 for weights, and 3 for ghost norms."""
    assert costs("materialize")[0] == pytest.approx(12 + 11 + 12 + 1.5, abs=0.1)
    assert costs("bookkeeping")[0] == pytest.approx(12 + 11 + 12 + 3, abs=0.1)
    assert costs("ghost")[0] == pytest.approx(12 + 22 + 12 + 3, abs=0.1)
    assert costs("ghost")[1] < costs("bookkeeping")[1] < costs("materialize")[1]


@pytest.mark.parametrize(("positions", "cheaper"), [(8, "bookkeeping"), (256, "materialize")])
def test_auto_takes_the_leaner_way(positions, cheaper):
    assert costs("auto", positions) == costs(cheaper, positions)


def test_bitfit_keeps_no_layer_input():
    products, held = costs("auto", positions=128, weights=False)
    assert products == pytest.approx(12 + 11, abs=0.1)
    assert held < 7  # whatever the depth; twelve layers' inputs alone would be 12
