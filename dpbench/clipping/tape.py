"""Watches a forward pass: follows the examples through it, and notes each place where they meet a parameter."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dpbench.clipping.escapes import READ, question_is_harmless, running_module, tensors_in
from dpbench.clipping.flow import Call, Operand, follow
from dpbench.clipping.operations import Operation, describe_operation
from dpbench.clipping.ownership import CUT, Axis, Lost, Owners
from dpbench.clipping.routes import Node
from dpbench.clipping.rules import RULES, Use
from dpbench.clipping.state import ModelState, StateGuard

# Of other operations only the first result is followed; what else they return is for the backward pass.
ALL_RESULTS_FOLLOWED = {"max", "min", "sort", "topk", "var_mean", "std_mean"}


@dataclass
class Site:
    """An operation's autograd node, its uses of shared tensors, and the versions of what those will read."""

    node: Node
    uses: list[Use]
    versions: list[int]


class Tape(StateGuard):
    def __init__(self, state: ModelState, examples: int) -> None:
        super().__init__(state)
        self.owners = Owners(examples)
        self.sites: list[Site] = []
        self.escape: Lost | None = None  # something of the examples that went on in Python, out of sight
        self.coarse = False  # whether anything was computed in 16 bits
        self.ungraphed = False  # whether a trainable tensor was used with autograd off
        self._pending: tuple[Tensor, list[Use]] | None = None

    def copy_input(self, tensor: Tensor) -> Tensor:
        """A copy of a tensor that has the examples on axis 0. Its storage must hold nothing else."""
        copy = super().copy_input(tensor)
        self.owners.mark(copy, Axis(0, 1, self.owners.examples))
        return copy

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._attach()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._pending:
            self._attach()
        operation, kwargs = describe_operation(func), kwargs or {}
        result = self.run_operation(func, operation, args, kwargs)
        if not operation.moves_no_data:
            self._watch(operation, operation.bind_arguments(args, kwargs), result)
        return result

    def _watch(self, operation: Operation, args: dict[str, Any], result: Any) -> None:
        owned, lost, learnt = [], [], False
        for name, value in args.items():
            for tensor in tensors_in(value):
                owner = self.owners.of(tensor)
                if owner is None:
                    learnt |= tensor.requires_grad
                elif isinstance(owner, Axis):
                    owned.append(Operand(name, tensor, owner))
                else:
                    lost.append(self._placed(CUT) if owner is CUT else owner)
        self.ungraphed |= learnt and not torch.is_grad_enabled()
        written = [tensor for name in operation.written for tensor in tensors_in(args[name])]
        for tensor in written:
            self.owners.countings.discard(tensor.untyped_storage())
        if not owned and not lost:
            if operation.name == "arange" and (args.get("start", 0), args.get("step", 1)) == (0, 1):
                self._note_counting(result)
            return

        outputs = list(tensors_in(result)) or written
        if not outputs:
            if result is not None and not (isinstance(result, bool) and question_is_harmless()):
                self.escape = self._placed(Lost(READ))
            return
        call = Call(operation.name, args, owned, outputs[0], self.owners)
        if lost:
            owner = max(lost, key=lambda each: each.mixed)
        elif isinstance(owner := follow(call, operation.flow), Lost):
            owner = self._placed(owner)
        self.owners.mark(outputs[0], owner)
        self.coarse |= outputs[0].dtype in (torch.bfloat16, torch.float16)
        if operation.sized_by_data and isinstance(owner, Lost):  # its shape tells of the examples
            self.escape = owner
        if isinstance(owner, Axis) and learnt and operation.name in RULES:
            self._note_uses(call, owner, in_place=bool(written))
        if isinstance(owner, Axis) and operation.name not in ALL_RESULTS_FOLLOWED:
            owner = Lost(f"a further result of `{operation.name}`")
        for tensor in outputs[1:] + written:
            if tensor is not outputs[0]:
                self.owners.mark(tensor, owner)

    def _note_counting(self, counting: Tensor) -> None:
        if len(counting) == self.owners.examples:
            self.owners.countings.add(counting.untyped_storage())

    def _note_uses(self, call: Call, axis: Axis, in_place: bool) -> None:
        # In place, a product loses its input, and a view's node is hidden inside one for the whole tensor.
        if in_place and (call.name not in ("add", "sub") or call.out._is_view()):
            return
        uses = [
            use
            for use in RULES[call.name](call, axis)
            if use.operand is not None
            and use.operand.requires_grad
            and use.operand.numel()
            and self.owners.of(use.operand) is None
        ]
        if uses and torch.is_grad_enabled():
            self._pending = call.out, uses

    def _attach(self) -> None:
        """Autograd gives a result its node only after the operation has returned."""
        if self._pending:
            out, uses = self._pending
            if out.grad_fn is not None:
                versions = [0 if use.reads is None else use.reads._version for use in uses]
                self.sites.append(Site(out.grad_fn, uses, versions))
            self._pending = None

    def note_exit(self, tensor: Tensor, how: str) -> None:
        super().note_exit(tensor, how)
        if self.owners.of(torch.func.debug_unwrap(tensor)) or (tensor.requires_grad and "hook" in how):
            self.escape = self._placed(Lost(how))

    def _placed(self, lost: Lost) -> Lost:
        return lost._replace(reason=f"{lost.reason} in {running_module(self._state.model)}")
