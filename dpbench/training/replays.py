"""CUDA graphs: a micro-batch's kernels are recorded once for each shape, and then run without Python."""

import gc
import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from dpbench.clipping.batches import Batch, LossFn
from dpbench.clipping.clipper import Clipper
from dpbench.clipping.unclipped import Unclipped
from dpbench.errors import first_line
from dpbench.generators import secret_randomness, serialize_python_generators
from dpbench.privacy.keys import Key
from dpbench.tasks.examples import Examples

COUNTS = "dpbench counts"  # a batch's entry: 1 for an example and 0 for a filler
MOST_GRAPHS = 256


def round_up(size: int) -> int:
    """To one of eight sizes in each doubling, so that shapes recur."""
    step = 1 << max(0, size.bit_length() - 4)
    return -(-size // step) * step


def padded(examples: Examples, piece: np.ndarray) -> dict[str, Tensor]:
    """Filled up with copies, which get a factor of zero in the sum."""
    places = np.arange(round_up(len(piece)))
    batch = examples.collate(piece[places % len(piece)], round_up)
    return batch | {COUNTS: torch.from_numpy(places < len(piece)).float()}


def _first(batch: Batch, count: int | None) -> Batch:
    return {name: tensor[:count] for name, tensor in batch.items() if name != COUNTS}


class Replays:
    """No value reaches the host while a graph is recorded, so what the clipper proved then holds for any data.

    A pass that cannot be recorded runs as usual, as do all later ones.
    """

    def __init__(self, loss_fn: LossFn, device: torch.device) -> None:
        self.refusal: str | None = None
        self._loss_fn, self._device = loss_fn, device
        self._stream = torch.cuda.Stream(device)
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Batch]] = {}
        self._rehearsed: set[Hashable] = set()
        self._state: list[object] = []

    def follow(self, model: nn.Module) -> None:
        """Forgets the graphs if a tensor has moved, or a layer has changed its mode."""
        tensors = chain(model.parameters(), model.buffers())
        state: list[object] = [layer.training for layer in model.modules()]
        state += [(each.data_ptr(), each.grad is not None and each.grad.data_ptr()) for each in tensors]
        if state != self._state:
            self._state = state
            self._forget()

    def _forget(self) -> None:
        self._graphs.clear()
        self._rehearsed.clear()

    def accumulate(self, summer: Clipper | Unclipped, batch: Batch, count: int, scale: float, key: Key) -> None:
        """`batch` is `count` examples, `padded`."""
        # The norm is part of a graph, and the noise follows the clipper's.
        setup = summer, scale, *(getattr(summer, name, None) for name in ("max_norm", "function", "per_layer"))
        kind = setup, *((name, tensor.shape, tensor.dtype) for name, tensor in batch.items())
        if kind not in self._graphs and not self.refusal:
            self._record(kind, summer, {name: tensor.clone() for name, tensor in batch.items()}, scale)
        if self.refusal:
            summer.accumulate(self._loss_fn, _first(batch, count), scale=scale, key=key)
            return
        graph, inputs = self._graphs[kind]
        for name, tensor in batch.items():
            inputs[name].copy_(tensor)
        with secret_randomness(key, self._device):  # a replay reads the generator as it is now
            graph.replay()

    def _record(self, kind: Hashable, summer: Clipper | Unclipped, inputs: Batch, scale: float) -> None:
        with self._aside():
            # Destroying one graph can free the cuBLAS workspace that the others use (pytorch/pytorch#193402).
            if len(self._graphs) >= MOST_GRAPHS:
                self._forget()
            self._rehearse(summer, inputs)
            self.refusal = getattr(summer, "slow_path", None)
            if not self.refusal:
                self.refusal = self._capture(kind, summer, inputs, scale)
        if self.refusal:
            self._forget()

    def _rehearse(self, summer: Clipper | Unclipped, inputs: Batch) -> None:
        """A first pass vets the model and sets the libraries up, neither of which can be recorded."""
        if (first := (summer, len(inputs[COUNTS]) > 1)) not in self._rehearsed:
            self._rehearsed.add(first)
            summer.accumulate(self._loss_fn, _first(inputs, 2), scale=0.0)
            torch.clear_autocast_cache()
            gc.collect()
            torch.cuda.empty_cache()

    def _capture(self, kind: Hashable, summer: Clipper | Unclipped, inputs: Batch, scale: float) -> str | None:
        """Why it failed, if it did. Nothing has then run, so the sums are as they were."""
        graph, mode, draws = torch.cuda.CUDAGraph(), torch.cuda.get_sync_debug_mode(), torch.get_rng_state()
        python_states = serialize_python_generators()
        pool = next((earlier.pool() for earlier, _ in self._graphs.values()), None)  # all share their memory
        torch.clear_autocast_cache()  # a cast that was kept would not follow the weights
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            torch.rand(1, device=self._device)  # the generator's first draw may wait
            with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
                torch.cuda.set_sync_debug_mode("error")  # raises before a wait can spoil the stream
            summer.add(self._loss_fn, _first(inputs, None), scale, inputs[COUNTS])
        except RuntimeError as error:
            return first_line(error)
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            torch.clear_autocast_cache()
            graph.capture_end()
        if not torch.equal(draws, torch.get_rng_state()) or python_states != serialize_python_generators():
            return "the model draws random numbers on the CPU"
        self._graphs[kind] = graph, inputs
        return getattr(summer, "slow_path", None)

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """CUDA records on any stream but the default one."""
        torch.cuda.synchronize(self._device)
        with torch.cuda.stream(self._stream):
            yield
        torch.cuda.synchronize(self._device)
