"""Random initial weights by a vectorized generator. torch's is several times slower, which a large model feels."""

from typing import Any

import torch

from dpbench.kernels import Interceptor
from dpbench.noise.blocks import CACHED_COUNT
from dpbench.noise.pcg import draw_pcg_gaussian
from dpbench.privacy.keys import Key


class FastNormals(Interceptor):
    """`torch.manual_seed` still decides the draws."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.normal_.default and not kwargs:
            out, mean, std = args[0], args[1] if len(args) > 1 else 0.0, args[2] if len(args) > 2 else 1.0
            if (
                out.is_cpu
                and out.dtype == torch.float32
                and out.is_contiguous()
                and out.numel() >= CACHED_COUNT
                and not mean
            ):
                draw_pcg_gaussian(out.detach().view(-1), std, Key(torch.randint(2**62, (1,)).numpy().tobytes()))
                return out
        return func(*args, **kwargs or {})
