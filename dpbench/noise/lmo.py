"""Independent LMO noise: Laplace noise whose rate is drawn for each coordinate."""

import torch
from torch import Tensor

from dpbench.noise.variates import draw_exponential, draw_uniform
from dpbench.privacy.keys import Key
from dpbench.privacy.lmo.family import Mixture

CPU_CHUNK, GPU_CHUNK = 2**23, 2**25  # coordinates; two temporary tensors have this size


def draw_lmo(out: Tensor, mixture: Mixture, scale: float, key: Key) -> None:
    """Overwrite the flat tensor `out` with `scale` times draws of `mixture`, which `key` determines."""
    if mixture.gamma and mixture.shape != int(mixture.shape):
        raise ValueError(f"mixture.shape must be an integer, not {mixture.shape}")
    for index, chunk in enumerate(out.split(GPU_CHUNK if out.is_cuda else CPU_CHUNK)):
        _draw_chunk(chunk, mixture, scale, key.child(index))


def _draw_chunk(out: Tensor, mixture: Mixture, scale: float, key: Key) -> None:
    term, rates = torch.empty_like(out), torch.full_like(out, mixture.floor)
    # A Gamma variate of integer shape is a sum of exponential ones.
    means = [mixture.gamma] * int(mixture.shape) + [mixture.exponential]
    for index, mean in enumerate(means):
        if mean:
            draw_exponential(term, mean, key.child("rate", index))
            rates += term
    if mixture.width:
        draw_uniform(term, mixture.width, key.child("uniform"))
        rates += term
    draw_exponential(out, scale, key.child("positive"))
    draw_exponential(term, scale, key.child("negative"))
    out.sub_(term).div_(rates)
