"""What the jobs need from a task."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dpbench.tasks.examples import Examples, MicroBatcher
from dpbench.tasks.shortcuts import LAST_MLP

Batch = dict[str, Tensor]


class Task(ABC):
    shortcuts: tuple[str, ...]  # the optimizations that `loss` uses, unless they are disabled on the model

    @abstractmethod
    def encode(self, rows: Any) -> Examples:
        """From a `datasets` table. Each example depends on its own row alone, and none is dropped."""

    @abstractmethod
    def invent(self, lengths: list[int], rng: np.random.Generator) -> Examples:
        """Random examples of these lengths, which hold no data."""

    @abstractmethod
    def loss(self, model: Any, batch: Batch) -> Tensor:
        """One loss for each example [B]."""

    @abstractmethod
    def stock_loss(self, model: Any, batch: Batch) -> Tensor:
        """The same losses, computed through the model's own modules as other libraries' examples do."""

    @abstractmethod
    def evaluate(self, model: Any, examples: Examples, batcher: MicroBatcher) -> dict[str, float]: ...

    def score_outputs(self, model: Any, rows: Any, batcher: MicroBatcher) -> dict[str, float]:
        """Metrics that are too slow to take more than once."""
        return {}


class Classification(Task):
    shortcuts: tuple[str, ...] = (LAST_MLP,)

    @abstractmethod
    def logits(self, model: Any, batch: Batch) -> Tensor:
        """[B, classes]"""

    def loss(self, model: Any, batch: Batch) -> Tensor:
        return self.losses(self.logits(model, batch), batch["labels"])

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, labels, reduction="none")

    def predictions(self, logits: Tensor) -> Tensor:
        return logits.argmax(1)

    def evaluate(self, model: Any, examples: Examples, batcher: MicroBatcher) -> dict[str, float]:
        batches = batcher(examples, np.arange(len(examples.lengths)))
        logits, labels = map(torch.cat, zip(*[(self.logits(model, each).float(), each["labels"]) for each in batches]))
        return {
            "accuracy": (self.predictions(logits) == labels).double().mean().item(),
            "eval_loss": self.losses(logits, labels).mean().item(),
        }
