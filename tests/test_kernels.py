import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from dpbench import kernels
from dpbench.noise.weights import FastNormals

CPU = torch.device("cpu")


def laid_out(layout, *shape):
    *lead, rows, columns = shape
    return {
        "rows": lambda: torch.randn(shape),
        "columns": lambda: torch.randn(*lead, columns, rows).mT,
        "strided": lambda: torch.randn(*lead, rows, 2 * columns + 1)[..., 1::2],
        "expanded": lambda: torch.randn(columns).expand(shape),
    }[layout]()


LAYOUTS = st.sampled_from(["rows", "columns", "strided", "expanded"])


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@given(first=LAYOUTS, second=LAYOUTS)
def test_onednn_products_keep_float32_precision(first, second):
    left, right, bias = laid_out(first, 2, 250, 140), laid_out(second, 2, 140, 260), torch.randn(520)[::2]
    exact = (left.double() @ right.double()).float()
    torch.testing.assert_close(kernels._bmm(left, right), exact, rtol=0, atol=1e-4)
    torch.testing.assert_close(kernels._mm(left[1], right[1]), exact[1], rtol=0, atol=1e-4)
    torch.testing.assert_close(kernels._addmm(bias, left[1], right[1]), exact[1] + bias, rtol=0, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_keeps_its_rate_and_follows_the_generator(dtype):
    ones = torch.ones(999, 1001, dtype=dtype)
    with kernels.fast_kernels(CPU):
        torch.manual_seed(1)
        first, second = F.dropout(ones, 0.25), F.dropout(ones, 0.25)
        torch.manual_seed(1)
        assert torch.equal(F.dropout(ones, 0.25), first)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3], rel=0.01)
    assert (first == 0).float().mean() == pytest.approx(0.25, abs=0.002)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.0625, abs=0.002)


def test_kept_casts_follow_a_changed_weight():
    layer, inputs, casts = torch.nn.Linear(4, 4, bias=False).requires_grad_(False), torch.randn(2, 4), {}
    with torch.autocast("cpu", torch.bfloat16), kernels.fast_kernels(CPU, casts):
        before = layer(inputs)
        assert torch.equal(layer(inputs), before) and len(casts) == 1
        layer.weight.mul_(2)
        assert torch.equal(layer(inputs), 2 * before)


@pytest.mark.parametrize(("mean", "std"), [(0, 1), (0, 0.02), (3, 1)])
def test_fast_initial_weights_have_the_asked_distribution_and_follow_the_seed(mean, std):
    def drawn():
        torch.manual_seed(0)
        with FastNormals():
            return torch.stack([torch.nn.init.normal_(torch.nn.Parameter(torch.empty(2**18)), mean, std) for _ in "ab"])

    weights = drawn().detach()
    assert torch.equal(weights, drawn()) and weights.corrcoef()[0, 1].abs() < 0.01
    assert (weights.mean().item(), weights.std().item()) == pytest.approx((mean, std), abs=0.01 * std)
