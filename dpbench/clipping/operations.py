"""What the schema and tags of an ATen operation say about its arguments and results."""

from functools import cache
from typing import Any, NamedTuple

import torch

from dpbench.clipping.flow import FLOWS, SHAPE_ONLY, Flow, pointwise

# These return views, though their schemas do not say so.
UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk"}
# The shapes of what these return depend on values, though their tags do not say so.
UNDECLARED_SIZES = ("_pack_padded_sequence", "_to_sparse", "_nested_tensor_from_mask")


class Operation(NamedTuple):
    name: str
    defaults: dict[str, Any]  # every argument, in order
    written: list[str]
    flow: Flow | None
    moves_no_data: bool
    sized_by_data: bool

    def bind_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return self.defaults | dict(zip(self.defaults, args)) | kwargs


@cache
def describe_operation(func: Any) -> Operation:
    arguments, name = func._schema.arguments, func.overloadpacket.__name__
    written = [each.name for each in arguments if each.alias_info and each.alias_info.is_write]
    name = name.removesuffix("_") if written and not name.endswith("__") else name
    flow = pointwise if torch.Tag.pointwise in func.tags else FLOWS.get(name)
    reshapes = torch.Tag.inplace_view in func.tags and name != "set"
    idle = func.is_view or reshapes or name in UNDECLARED_VIEWS or name in SHAPE_ONLY
    defaults = {each.name: each.default_value for each in arguments}
    sized_by_data = torch.Tag.dynamic_output_shape in func.tags or name.startswith(UNDECLARED_SIZES)
    return Operation(name, defaults, written, flow if func.namespace == "aten" else None, idle, sized_by_data)
