"""The Triton kernels against torch in float64. Without a GPU, Triton's interpreter runs them, in float16."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from dpbench.clipping.escapes import Exits
from dpbench.clipping.rounding import has_bfloat16_tensor_cores

DEVICE, HALF = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float16)
fused = pytest.importorskip("dpbench.fused")


def drawn(*shape, dtype=HALF):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, dtype)


def compute_expected_moments(left, right):
    left, right = left.double(), right.double()
    left_gram, right_gram = left @ left.mT, right @ right.mT
    left_norms, right_norms = left.norm(dim=2), right.norm(dim=2)
    left_moment = torch.einsum("bt,bts,bs->b", left_norms, right_gram.abs(), left_norms)
    right_moment = torch.einsum("bt,bts,bs->b", right_norms, left_gram.abs(), right_norms)
    squared_norm, magnitude = (left.mT @ right).square().sum((1, 2)), (left_norms * right_norms).sum(1)
    return torch.stack([squared_norm, left_moment + right_moment, left_moment, magnitude.square()])


@pytest.mark.parametrize("dtype", [HALF, torch.float32])
@pytest.mark.parametrize(("tokens", "p", "d"), [(1, 5, 3), (17, 64, 130), (100, 200, 128), (130, 7, 64)])
def test_ghost_moments_match_float64(tokens, p, d, dtype):
    left, right = drawn(3, tokens, p, dtype=dtype), drawn(3, tokens, 2 * d, dtype=dtype)[:, :, d:]
    expected = compute_expected_moments(left, right)
    torch.testing.assert_close(fused.compute_ghost_moments(left, right), expected, rtol=1e-5, atol=0)


@pytest.mark.skipif(DEVICE == "cpu", reason="checks the additions of a GPU's tensor cores")
@pytest.mark.parametrize("dtype", [HALF, torch.float32])
def test_ghost_moment_error_does_not_grow_with_the_width(dtype):
    """Every addition of equal terms rounds the same way, which is the worst case for a sum in sequence."""
    left, right = (drawn(64, 1, width, dtype=dtype).expand(-1, 2, -1) for width in (64, 3))
    left = left.repeat(1, 1, 4096)
    found, expected = fused.compute_ghost_moments(left, right), compute_expected_moments(left, right)
    assert ((found[0] - expected[0]).abs() <= fused.GRAM_ROUNDING_COUNT * 2**-24 * expected[2]).all()


def test_a_dropped_example_becomes_zero_and_the_others_are_kept():
    values, factors = drawn(4, 3, 1500), torch.tensor([0.3, 0.0, 1.0, 0.7], device=DEVICE)
    values[1, 2, 9] = torch.nan
    dropped = factors == 0
    kept = values.masked_fill(dropped[:, None, None], 0)
    assert torch.equal(fused.scale(values, factors, dropped), (kept * factors[:, None, None]).to(HALF))
    assert torch.equal(fused.clear_(values.mT, dropped).mT, kept)
    assert fused.span(values.transpose(0, 1)) is None


@pytest.mark.parametrize("centred", [True, False])
def test_gain_gradients_are_those_of_autograd(centred):
    inputs, grads = drawn(3, 19, 50) + 2, drawn(3, 19, 51)[:, :, 1:]
    gains = torch.ones(3, 1, 50, dtype=torch.float64, device=DEVICE, requires_grad=True)
    ((F.layer_norm if centred else F.rms_norm)(inputs.double(), [50], eps=0.1) * gains).backward(grads.double())
    torch.testing.assert_close(fused.gain_gradients(grads, inputs, 0.1, centred), gains.grad[:, 0].float())


def test_cross_entropy_leaves_out_the_padding_of_the_vocabulary():
    logits, targets = 3 * drawn(2, 3, 4224, dtype=torch.float32), torch.tensor([[0, 4199, 7], [4096, 1, 2]]).to(DEVICE)
    logits[0, 2, 8:] = -torch.inf
    real = logits[..., :4200].double().requires_grad_()
    expected = F.cross_entropy(real.mT, targets, reduction="none")
    expected.sum().backward()
    with Exits(lambda _, how: pytest.fail(f"the clipper would take the slow path for {how}"), []):
        losses = fused.cross_entropy_(logits, targets[..., None], 4200)
    torch.testing.assert_close(losses[..., 0], expected.float())
    torch.testing.assert_close(logits, F.pad(real.grad, (0, 24)).float())


def test_kernels_compile_within_the_shared_memory_of_an_a10():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py")]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert [int(line) <= 99 * 2**10 for line in output.split()] == [True] * 3


@pytest.mark.parametrize(("capability", "expected"), [((7, 5), False), ((8, 0), True), ((12, 0), True)])
def test_bfloat16_matmul_needs_compute_capability_8(capability, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert has_bfloat16_tensor_cores.__wrapped__(torch.device("cuda", 0)) == expected
