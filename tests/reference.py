"""The independent answer: plain autograd on one example at a time."""

import warnings

import torch

import dpbench
from dpbench.clipping.clipper import METHODS, SlowPathWarning

__all__ = ["METHODS", "assert_exact", "clipped_sum", "loop", "rows", "summed"]


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def rows(batch, indices):
    return {name: tensor[indices] for name, tensor in batch.items()}


def summed(model):
    return torch.cat([parameter.grad.flatten() for parameter in trainable(model)])


def loop(model, loss_fn, singles):
    """[examples, parameters]"""
    gradients = []
    for single in singles:
        model.zero_grad()
        loss_fn(model, single).sum().backward()
        parts = [torch.zeros_like(each) if each.grad is None else each.grad.to_dense() for each in trainable(model)]
        gradients.append(torch.cat([part.flatten() for part in parts]))
    model.zero_grad()
    return torch.stack(gradients)


def clipped_sum(model, loss_fn, batch, max_norm, method="auto", slow=False, **options):
    model.zero_grad()
    clipper = dpbench.Clipper(model, max_norm, method, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SlowPathWarning)
        norms = clipper.accumulate(loss_fn, batch)
    # The slow path is exact by construction, so a test that fell onto it would prove nothing of the fast one.
    assert slow is None or bool(clipper.slow_path) == slow, clipper.slow_path
    return summed(model), norms


def assert_exact(model, loss_fn, batch, method, singles=None, slow=False, tolerance=1e-7):
    """The sum and the norms are the loop's, and removing an example moves the sum by at most the clipping norm."""
    count = len(next(iter(batch.values())))
    gradients = loop(model, loss_fn, singles or [rows(batch, [index]) for index in range(count)])
    norms = gradients.norm(dim=1)
    max_norm = 0.9 * float(norms.median()) or 1.0  # some examples are clipped, and as a rule some are not
    expected = (max_norm / norms).clamp(max=1) @ gradients
    found, found_norms = clipped_sum(model, loss_fn, batch, max_norm, method, slow)
    torch.testing.assert_close(found_norms, norms, rtol=tolerance, atol=tolerance * max_norm)
    assert (found - expected).norm() <= tolerance * max_norm * count
    without, _ = clipped_sum(model, loss_fn, rows(batch, slice(1, None)), max_norm, method, slow=None)
    assert (found - without).norm() <= max_norm * (1 + tolerance * count)
