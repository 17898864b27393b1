"""Data sets with random access, which know what each example costs before it is padded."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

Stretch = Callable[[int], int]  # from the length that a batch needs to the length that it is padded to
CUTS = 256  # a large batch is cut only at about this many places, which keeps the search short


@runtime_checkable
class Examples(Protocol):
    lengths: np.ndarray  # in tokens, one for each example

    def collate(self, indices: np.ndarray, stretch: Stretch = int) -> dict[str, Tensor]: ...


class Tensors:
    """Examples of one shape, on axis 0 of each tensor."""

    def __init__(self, tensors: Mapping[str, Tensor], length: int) -> None:
        self._tensors = tensors
        self.lengths = np.full(len(next(iter(tensors.values()))), length)

    def collate(self, indices: np.ndarray, stretch: Stretch = int) -> dict[str, Tensor]:
        return {name: tensor[torch.from_numpy(indices)] for name, tensor in self._tensors.items()}


class Indexed:
    """A map-style data set of dicts, whose tensors have one shape."""

    def __init__(self, dataset: Any, length: int) -> None:
        self._dataset = dataset
        self.lengths = np.full(len(dataset), length)

    def collate(self, indices: np.ndarray, stretch: Stretch = int) -> dict[str, Tensor]:
        return default_collate([self._dataset[index] for index in indices.tolist()])


class Sequences:
    """Token sequences, padded on the right to the longest of each batch. `values` hold one number an example."""

    def __init__(
        self,
        input_ids: Sequence[Sequence[int]],
        pad_token_id: int,
        token_type_ids: Sequence[Sequence[int]] | None = None,
        **values: Sequence[int] | np.ndarray,
    ) -> None:
        # A caller that pads further replaces `lengths`, by which micro-batches are sized.
        self.lengths = self.token_counts = np.fromiter(map(len, input_ids), dtype=np.int64)
        self._starts, self._longest = np.cumsum(self.lengths) - self.lengths, int(self.lengths.max(initial=0))
        columns = {"input_ids": (input_ids, pad_token_id), "token_type_ids": (token_type_ids, 0)}
        self._columns = {
            name: (np.fromiter(chain.from_iterable(rows), dtype=np.int32), pad)
            for name, (rows, pad) in columns.items()
            if rows is not None
        }
        self.values = {name: np.array(column, dtype=np.int64) for name, column in values.items()}

    def collate(self, indices: np.ndarray, stretch: Stretch = int) -> dict[str, Tensor]:
        # No longer than the longest example, which is known to fit the model.
        positions = np.arange(min(stretch(int(self.token_counts[indices].max())), self._longest))
        real = positions < self.token_counts[indices, None]
        where = (self._starts[indices, None] + positions) * real
        batch: dict[str, np.ndarray] = {"attention_mask": real}
        batch |= {name: np.where(real, flat[where], pad) for name, (flat, pad) in self._columns.items()}
        batch |= {name: column[indices] for name, column in self.values.items()}
        return {name: torch.from_numpy(column).long() for name, column in batch.items()}


def cut(lengths: np.ndarray, budget: int, overhead: int) -> list[slice]:
    """Cuts ascending `lengths` into runs of least total cost, where a run costs its padded tokens plus `overhead`.

    No run holds more than `budget` padded tokens, unless it is a single example.
    """
    cost, start_of = np.zeros(len(lengths) + 1), np.zeros(len(lengths) + 1, dtype=np.int64)
    for end, longest in enumerate(lengths.tolist(), start=1):
        earliest = max(0, end - max(1, budget // max(1, longest)))
        sizes = np.arange(end - earliest, 0, -1)
        # The small square breaks ties towards runs of equal size, which have the lowest peak.
        options = cost[earliest:end] + sizes * longest + 1e-9 * sizes**2
        start_of[end] = earliest + options.argmin()
        cost[end] = options.min() + overhead
    runs, end = [], len(lengths)
    while end:
        runs.append(slice(int(start_of[end]), end))
        end = int(start_of[end])
    return runs


class MicroBatcher:
    """Serves a set of examples in pieces of bounded size and little padding. `tokens=0` serves it whole."""

    def __init__(self, device: torch.device, tokens: int | None = None, recorded: bool = False) -> None:
        # What one more pass costs, in tokens' worth of time, is far higher on a GPU, and most if Python runs it.
        default, self.overhead = (2048, 128) if device.type == "cpu" else (16384, 2048 if recorded else 8192)
        self.device, self.tokens = device, default if tokens is None else tokens

    def __call__(self, examples: Examples, indices: np.ndarray) -> Iterator[dict[str, Tensor]]:
        return (self.serve(examples, piece) for piece in self.pieces(examples, indices))

    def pieces(self, examples: Examples, indices: np.ndarray) -> list[np.ndarray]:
        ordered = indices[np.argsort(examples.lengths[indices], kind="stable")]
        if not (self.tokens and len(ordered)):
            return [ordered] if len(ordered) else []
        lengths = examples.lengths[ordered]
        grain = max(1, min(len(ordered) // CUTS, self.tokens // (8 * max(1, lengths[-1]))))
        longest = lengths[np.minimum(np.arange(grain, len(ordered) + grain, grain), len(ordered)) - 1]
        runs = cut(grain * longest, self.tokens, self.overhead)
        return [ordered[grain * run.start : grain * run.stop] for run in runs]

    def unsorted(self, examples: Examples, indices: np.ndarray) -> Iterator[dict[str, Tensor]]:
        """As an ordinary loader would: equal pieces in the given order, each padded to its longest example."""
        size = max(1, self.tokens // examples.lengths[indices].max()) if self.tokens else len(indices)
        for piece in np.array_split(indices, -(-len(indices) // size)):
            yield self.serve(examples, piece)

    def serve(self, examples: Examples, piece: np.ndarray) -> dict[str, Tensor]:
        return self.moved(examples.collate(piece))

    def moved(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor.to(self.device, non_blocking=True) for name, tensor in batch.items()}
