"""A backward pass that computes no plain weight gradient, and hands over per-example gradients as they appear."""

from collections import Counter
from collections.abc import Callable, Collection
from functools import partial

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from dpbench.clipping.gradients import Gradient
from dpbench.clipping.routes import Node, Route, ancestors, parameters_of, route
from dpbench.clipping.tape import Tape

Receiver = Callable[[Tensor, list[Gradient]], None]


class Backward:
    """`uncovered` lists the parameters that reach the losses past every rule. It must be empty to `run`."""

    def __init__(self, losses: Tensor, tape: Tape, trainable: Collection[Tensor]) -> None:
        self._losses = losses
        self._taps: dict[Node, list[tuple[Callable[[Tensor], Gradient], Route]]] = {}
        closed: dict[Node, list[Node]] = {}
        while tape.sites:  # emptied, so that a layer's input is freed once its gradient has been used
            site = tape.sites.pop()
            routes = [
                route(use.operand, use.aligned, trainable)
                for use, version in zip(site.uses, site.versions)
                if use.operand is not None and (use.reads is None or use.reads._version == version)
            ]
            if len(routes) == len(site.uses) and all(routes):
                self._taps[site.node] = [
                    (use.gradient, to) for use, to in zip(site.uses, routes) if to and to.parameters
                ]
                closed[site.node] = [
                    node
                    for node, _ in site.node.next_functions
                    if node is not None and any(_is_node_of(node, use.operand) for use in site.uses)
                ]
        reached = list(ancestors(losses.grad_fn, closed)) if losses.grad_fn else []
        self._taps = {node: self._taps[node] for node in reached if self._taps.get(node)}
        self.uncovered = parameters_of(reached, trainable) + [each for each in trainable if each._backward_hooks]
        # Reentrant checkpointing, and own functions like it, hide their part of the graph until they run backward.
        custom = [type(node).__name__ for node in reached if isinstance(node, BackwardCFunction)]
        if "CheckpointFunctionBackward" in custom or (custom and tape.ungraphed):
            self.uncovered = list(trainable)

    def run(self, receive: Receiver, again: bool = False) -> None:
        """Calls `receive` once for each parameter, with the gradients from all its uses. `again` keeps the graph."""
        taps = dict(self._taps) if again else self._taps
        awaited = Counter(parameter for each in taps.values() for _, to in each for parameter in to.parameters)
        arrived: dict[Tensor, list[Gradient]] = {}

        def tap(node: Node, grads: tuple[Tensor | None, ...]) -> None:
            if grads[0] is None:
                return
            for gradient_of, to in taps.pop(node):
                for parameter, gradient in zip(to.parameters, to.carry(gradient_of(grads[0]))):
                    arrived.setdefault(parameter, []).append(gradient)
                    if len(arrived[parameter]) == awaited[parameter]:
                        receive(parameter, arrived.pop(parameter))

        if not taps:
            return
        hooks = [node.register_prehook(partial(tap, node)) for node in taps]
        try:
            # Asked for these nodes alone, autograd skips the weights' gradients and stops at the earliest node.
            edges = [GradientEdge(node, 0) for node in taps]
            torch.autograd.backward(self._losses, torch.ones_like(self._losses), retain_graph=again, inputs=edges)
        finally:
            for hook in hooks:
                hook.remove()
        with torch.no_grad():
            for parameter, gradients in arrived.items():  # some of their uses got no gradient
                receive(parameter, gradients)


def _is_node_of(node: Node, tensor: Tensor | None) -> bool:
    return tensor is not None and (node is tensor.grad_fn or getattr(node, "variable", None) is tensor)
