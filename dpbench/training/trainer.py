"""Runs a plan: draws each batch as the accountant assumes, and counts what has been spent."""

import hashlib
import warnings
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler

from dpbench.clipping.arguments import require_flag, require_loss_function, require_size, require_type
from dpbench.clipping.batches import LossFn, count_examples
from dpbench.clipping.clipper import Clipper, SlowPathWarning
from dpbench.clipping.unclipped import Unclipped
from dpbench.errors import UsageError
from dpbench.generators import resolve_key, secret_randomness
from dpbench.noise.streams import Noise
from dpbench.privacy.keys import Key
from dpbench.privacy.planning import Plan
from dpbench.tasks.examples import Examples, Indexed, MicroBatcher, Tensors
from dpbench.training import ranks
from dpbench.training.preflight import Preflight
from dpbench.training.step import Step
from dpbench.training.validation import validate_data, validate_optimizer

ASSUMED_TOKENS = 32  # of an example whose length is not known
COMPARED_ROWS = 64  # between the ranks


class Trainer:
    """`data` is a dict of tensors or a map-style data set of dicts; the trainer does all the sampling.

    A micro-batch holds at most `micro_batch_tokens`, where each example of such data counts as 32.
    Passing `key` makes the run repeatable, and so not private.
    With `cuda_graphs`, the Python of the model and of `loss_fn` runs only once for each shape of micro-batch.
    In a process group, every rank gives all the data, and takes the first rank's weights, plan and key.
    """

    def __init__(
        self,
        clipper: Clipper | Unclipped,
        loss_fn: LossFn,
        data: Any,
        plan: Plan,
        optimizer: torch.optim.Optimizer,
        *,
        precision: str = "fp32",
        micro_batch_tokens: int | None = None,
        key: Key | None = None,
        cuda_graphs: bool = False,
    ) -> None:
        require_type("clipper", clipper, Clipper | Unclipped, "a dpbench.Clipper")
        require_loss_function(loss_fn)
        require_type("plan", plan, Plan, "a Plan from dpbench.plan")
        validate_optimizer(optimizer, clipper.model)
        if micro_batch_tokens is not None:
            require_type("micro_batch_tokens", micro_batch_tokens, Integral, "an integer")
            require_size("micro_batch_tokens", micro_batch_tokens)
        require_flag("cuda_graphs", cuda_graphs)
        resolved_key = resolve_key(key)
        self.clipper, self.plan, self.examples = clipper, plan, _as_examples(data)
        if len(self.examples.lengths) != plan.examples:
            found = len(self.examples.lengths)
            raise UsageError(f"the plan is for {plan.examples} examples and the data has {found}; plan for {found}")
        self.update = Step(clipper.model, loss_fn, optimizer, precision, micro_batch_tokens, cuda_graphs)
        validate_data(self.examples, plan, self.update.batcher)
        self._preflight = Preflight(self.update, self.examples)
        if ranks.count() > 1:
            self.plan = _join(clipper, plan, self.examples, self.update.batcher)
        self.steps_taken = 0
        key, self._secret = ranks.from_first((resolved_key, key is None))
        self.noise = Noise(self.plan, key)

    def step(self) -> None:
        """Takes the plan's next step. An empty batch is a step of noise alone.

        The step is charged once its batch is read, even if it then fails, so its noise is never drawn again. Whatever
        the preflight refuses is not charged.
        """
        step = self.steps_taken
        indices = self.plan.sample(step, self.noise.key)
        self._preflight.run(self.clipper, self.noise)
        with warnings.catch_warnings():
            # The preflight has warned. A warning from here on would depend on the batch.
            warnings.simplefilter("ignore", SlowPathWarning)
            self.update(self.noise, step, self.clipper, self.examples, indices, self._charge_step)

    def _charge_step(self) -> None:
        self.steps_taken += 1

    @property
    def privacy(self) -> dict[str, Any]:
        """The (ε, δ) of the steps taken so far, with its assumptions."""
        spent = self.plan.spent(self.steps_taken)
        if self._secret:
            return spent
        void = {"epsilon": float("inf"), "accountant": "none: the key was given", "private": False}
        return spent | void | {"epsilon_with_a_secret_key": spent["epsilon"]}


def _join(clipper: Clipper | Unclipped, plan: Plan, examples: Examples, batcher: MicroBatcher) -> Plan:
    """Each rank cuts the batch itself. If they cut it differently, an example could count twice."""
    from dpbench.privacy.storing import restore_plan, store_plan

    if isinstance(clipper.model, torch.nn.parallel.DistributedDataParallel):
        raise UsageError("the trainer adds up the ranks' gradients itself; pass the model without its wrapper")
    digest = hashlib.sha256(examples.lengths.tobytes())
    with secret_randomness(Key(b"the same augmentation"), torch.device("cpu")):
        for index in np.linspace(0, plan.examples - 1, COMPARED_ROWS, dtype=int):
            for tensor in examples.collate(np.array([index])).values():
                digest.update(tensor.cpu().flatten().clone().view(torch.uint8).numpy().data)
    if not ranks.agree(digest.digest()):
        raise UsageError("the ranks have different data; give each of them the whole data set, in the same order")
    clipping = [getattr(clipper, name, None) for name in ("max_norm", "function", "per_layer")]
    trained = [name for name, each in clipper.model.named_parameters() if each.requires_grad]
    if not ranks.agree((plan.steps, batcher.tokens, batcher.overhead, clipping, trained)):
        raise UsageError("the ranks differ in steps, micro-batches, clipping or what trains; set them all alike")
    ranks.copy_from_first(clipper.model)
    return restore_plan(ranks.from_first(store_plan(plan)))


def _as_examples(data: Any) -> Examples:
    if isinstance(data, Examples):
        return data
    if isinstance(data, DataLoader | Sampler):
        raise UsageError(
            f"a {type(data).__name__} draws its own batches, which the plan's ε would not describe; pass the data set"
        )
    if isinstance(data, Mapping):
        count_examples(data)
        return Tensors(data, ASSUMED_TOKENS)
    if isinstance(data, IterableDataset) or not (hasattr(data, "__getitem__") and hasattr(data, "__len__")):
        raise UsageError("sampling needs random access; pass a dict of tensors or a map-style data set")
    return Indexed(data, ASSUMED_TOKENS)
