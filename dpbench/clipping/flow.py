"""How each ATen operation carries the examples from its operands to its result.

A rule says which dimension of the result an operand's example axis becomes. Where there is no rule, or it declines,
the result is `Lost`, and the examples are run one at a time: a missing rule costs speed, never exactness.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from dpbench.clipping.ownership import Axis, Lost, Owners

MIXES = -1


class Operand(NamedTuple):
    name: str
    tensor: Tensor
    axis: Axis


class Call(NamedTuple):
    name: str  # without the underscore of an in-place form
    args: dict[str, Any]
    owned: list[Operand]
    out: Tensor
    owners: Owners


Flow = Callable[[Call, Operand], int | None]


def follow(call: Call, flow: Flow | None) -> Axis | Lost:
    axes = set()
    for operand in call.owned:
        dim = flow(call, operand) if flow else None
        if dim == MIXES:
            return Lost(f"`{call.name}` over the batch", mixed=True)
        kept = dim is not None and call.out.shape[dim : dim + 1] == (operand.tensor.shape[operand.axis.dim],)
        axes.add(Axis(dim, operand.axis.run, operand.axis.examples) if kept and dim is not None else None)
    return (len(axes) == 1 and axes.pop()) or Lost(f"`{call.name}`")


def pointwise(call: Call, operand: Operand) -> int:
    return operand.axis.dim + call.out.ndim - operand.tensor.ndim


def _along_dims(across: int | None) -> Flow:
    """For operations that act along their `dim` argument, or along all dimensions without one."""

    def flow(call: Call, operand: Operand) -> int | None:
        ndim, dim = operand.tensor.ndim, operand.axis.dim
        given = call.args.get("dim", call.args.get("dims"))
        dims = [each % ndim for each in ([given] if isinstance(given, int) else given or range(ndim))]
        if dim in dims:
            return across
        return dim if call.out.ndim == ndim else dim - sum(each < dim for each in dims)

    return flow


def _on_last(count: int | Callable[[Call], int]) -> Flow:
    def flow(call: Call, operand: Operand) -> int | None:
        last = count if isinstance(count, int) else count(call)
        return operand.axis.dim if operand.axis.dim < operand.tensor.ndim - last else None

    return flow


def _batch_first(call: Call, operand: Operand) -> int | None:
    per_example = operand.name in ("input", "self", "target", "query", "key", "value", "attn_mask", "attn_bias", "grid")
    return 0 if per_example and operand.axis.dim == 0 and operand.tensor.ndim >= call.out.ndim else None


def _batch_norm(call: Call, operand: Operand) -> int | None:
    if not call.args.get("training"):
        return _batch_first(call, operand)
    return 1 if operand.axis.dim == 1 and operand.name == "input" else MIXES  # instance norm folds B into the channels


def _loss(flow: Flow) -> Flow:
    return lambda call, operand: MIXES if call.args["reduction"] else flow(call, operand)


def _nll(call: Call, operand: Operand) -> int | None:
    return _batch_first(call, operand) if call.out.ndim else None


def _product(**subscripts: str) -> Flow:
    def flow(call: Call, operand: Operand) -> int:
        if operand.name not in subscripts:  # the added term
            return pointwise(call, operand)
        return subscripts["out"].find(subscripts[operand.name][operand.axis.dim])  # −1, MIXES, if it is summed over

    return flow


def _embedding(call: Call, operand: Operand) -> int | None:
    return operand.axis.dim if operand.name == "indices" and not call.args["scale_grad_by_freq"] else None


def _stack(call: Call, operand: Operand) -> int:
    return operand.axis.dim + (call.args["dim"] % call.out.ndim <= operand.axis.dim)


def _index_select(call: Call, operand: Operand) -> int | None:
    return call.args["dim"] % call.out.ndim if operand.name == "index" else _along_dims(None)(call, operand)


def _index(call: Call, operand: Operand) -> int | None:
    source, indices = call.args["self"], call.args["indices"]
    used = [dim for dim, index in enumerate(indices) if index is not None]
    if any(indices[dim].element_size() == 1 for dim in used):  # a mask selects a number of rows that the data decides
        return None
    # The broadcast indices take the place of the dimensions that they index if those are adjacent, else the front.
    start = used[0] if used[-1] - used[0] < len(used) else 0
    width = call.out.ndim - source.ndim + len(used)
    dim = operand.axis.dim
    if operand.name == "indices":
        return start + width - operand.tensor.ndim + dim
    if dim not in used:
        place = dim - sum(each < dim for each in used)
        return place if place < start else place + width
    counting = call.owners.counting_dim(indices[dim])
    return None if counting is None else start + width - indices[dim].ndim + counting


def _index_put(call: Call, operand: Operand) -> int | None:
    """Only as `x[mask] = number`."""
    mask, *others = call.args["indices"]
    fills = not others and mask is not None and mask.element_size() == 1 and not call.args["values"].ndim
    return operand.axis.dim if fills else None


# These read nothing of their operand but its shape and type.
SHAPE_ONLY = {
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like"),
    *("new_empty", "new_zeros", "new_ones", "new_full", "new_empty_strided"),
}
BATCH_NORMS = "native_batch_norm cudnn_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training"
ATTENTIONS = "flash_attention flash_attention_for_cpu efficient_attention cudnn_attention"

# Operations that torch tags as pointwise need no entry.
_FLOWS: dict[str, Flow] = {
    "_to_copy copy fill zero masked_fill where native_dropout bernoulli repeat floor_divide hardswish gelu": pointwise,
    "leaky_relu elu celu softplus hardtanh hardsigmoid mish threshold log_sigmoid_forward _prelu_kernel": pointwise,
    "rsub __and__ __or__ __iand__ __ior__": pointwise,
    "sum mean prod var std var_mean std_mean linalg_vector_norm logsumexp": _along_dims(MIXES),
    "_softmax _safe_softmax _log_softmax": _along_dims(MIXES),
    "max min amax amin argmax argmin any all cumsum cumprod sort topk": _along_dims(None),
    "cat gather scatter scatter_add flip roll glu": _along_dims(None),
    "stack": _stack,
    "index_select": _index_select,
    "index": _index,
    "index_put": _index_put,
    "embedding": _embedding,
    "mm": _product(self="ik", mat2="kj", out="ij"),
    "addmm": _product(mat1="ik", mat2="kj", out="ij"),
    "bmm": _product(self="bik", mat2="bkj", out="bij"),
    "baddbmm": _product(batch1="bik", batch2="bkj", out="bij"),
    "mv": _product(self="ik", vec="k", out="i"),
    "native_layer_norm _fused_rms_norm": _on_last(lambda call: len(call.args["normalized_shape"])),
    "constant_pad_nd": _on_last(lambda call: len(call.args["pad"]) // 2),
    "reflection_pad1d replication_pad1d upsample_nearest1d upsample_linear1d": _on_last(1),
    "reflection_pad2d replication_pad2d upsample_nearest2d upsample_bilinear2d upsample_bicubic2d": _on_last(2),
    "max_pool2d_with_indices avg_pool2d _adaptive_avg_pool2d adaptive_max_pool2d tril triu": _on_last(2),
    "max_pool3d_with_indices avg_pool3d _adaptive_avg_pool3d": _on_last(3),
    "convolution native_group_norm grid_sampler_2d": _batch_first,
    " ".join(f"_scaled_dot_product_{kind}" for kind in ATTENTIONS.split()): _batch_first,
    BATCH_NORMS: _batch_norm,
    "nll_loss_forward nll_loss2d_forward": _loss(_nll),
    "mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits": _loss(pointwise),
}
FLOWS = {name: flow for names, flow in _FLOWS.items() for name in names.split()}
