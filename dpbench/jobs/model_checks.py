"""Runs a model on synthetic examples, so that what it cannot do is refused before the first step."""

from typing import Any

import numpy as np
import torch

from dpbench.errors import UsageError
from dpbench.generators import secret_randomness
from dpbench.kernels import fast_kernels
from dpbench.models.sources import is_out_of_memory
from dpbench.models.validation import refuse_on_failure
from dpbench.settings import ModelSettings
from dpbench.tasks.examples import Examples, MicroBatcher
from dpbench.tasks.generation import Generation
from dpbench.tasks.shortcuts import DYNAMIC_PADDING, GENERATION_CACHE, get_disabled, set_disabled
from dpbench.tasks.task import Batch, Task
from dpbench.training.exactness import evaluation_mode
from dpbench.training.shortcut_check import LOSS_TOLERANCE, PROBE_KEY, disable_inexact_shortcuts

PROBE_LENGTHS = (4, 11, 7)
PROBE_NEW_TOKENS = 3
CAUSALITY_TOLERANCE = 1e-4  # relative to the norm of the logits


class ModelChecks:
    def __init__(self, settings: ModelSettings, task: Task, seq_len: int | None, device: torch.device) -> None:
        self.settings, self.task, self.device = settings, task, device
        self.probe_lengths = [min(length, seq_len or length) for length in PROBE_LENGTHS]

    def create_examples(self, lengths: list[int]) -> Examples:
        return self.task.invent(lengths, np.random.default_rng(0))

    def _create_batch(self, lengths: list[int]) -> Batch:
        return MicroBatcher(self.device).serve(self.create_examples(lengths), np.arange(len(lengths)))

    def check_loss(self, model: Any) -> None:
        """Disables the shortcuts that are not exact on `model`, and refuses a generator that sees later tokens."""
        with refuse_on_failure(self.settings, "compute this task's loss"), fast_kernels(self.device):
            batch = self._create_batch(self.probe_lengths[:2])
            disable_inexact_shortcuts(model, self.task.loss, batch, self.task.shortcuts)
            if isinstance(self.task, Generation):
                self._check_causality(model)

    def _check_causality(self, model: Any) -> None:
        length = max(self.probe_lengths)
        first, second = self._create_batch([length] * 2)["input_ids"]
        shared_length = length // 2
        second[:shared_length] = first[:shared_length]

        def compute_logits(ids: torch.Tensor) -> torch.Tensor:
            with torch.no_grad(), evaluation_mode(model), secret_randomness(PROBE_KEY, self.device):
                return model(input_ids=ids[None], attention_mask=torch.ones_like(ids)[None]).logits[0, :shared_length]

        expected = compute_logits(first)
        if (compute_logits(second) - expected).norm() > CAUSALITY_TOLERANCE * expected.norm():
            raise UsageError(
                f"model={self.settings.name} is not causal: its logits depend on later tokens, so it would be trained "
                "to copy its labels; use a causal language model"
            )

    def check_padding(self, model: Any, pad_token_id: int) -> None:
        """Disables dynamic padding if it affects `model`, since one example would then change the others' gradients."""
        try:
            with evaluation_mode(model), secret_randomness(PROBE_KEY, self.device), torch.enable_grad():
                is_affected = self._is_affected_by_padding(model, pad_token_id)
        except Exception as error:  # some models cannot run a short sequence
            if is_out_of_memory(error):
                raise
            is_affected = True
        if is_affected:
            set_disabled(model, get_disabled(model) | {DYNAMIC_PADDING})

    def _is_affected_by_padding(self, model: Any, pad_token_id: int) -> bool:
        """The gradient of masked embeddings is exactly zero, so it shows a dependence of any size."""
        offsets = []

        def add_offset(module: Any, args: Any, output: torch.Tensor) -> torch.Tensor:
            offsets.append(torch.zeros_like(output, requires_grad=True))
            return output + offsets[-1] * (args[0] == pad_token_id)[..., None]

        examples, batcher = self.create_examples(self.probe_lengths), MicroBatcher(self.device)
        with model.get_input_embeddings().register_forward_hook(add_offset):
            losses = self.task.loss(model, batcher.serve(examples, np.arange(len(self.probe_lengths))))
        if offsets and torch.autograd.grad(losses.sum(), offsets[0])[0].any():
            return True
        with torch.no_grad():
            unpadded_loss = self.task.loss(model, batcher.serve(examples, np.arange(1)))
        return not torch.allclose(losses[:1], unpadded_loss, rtol=LOSS_TOLERANCE, atol=1e-6)

    def check_length(self, model: Any, length: int) -> None:
        """A model may have limits on length that its configuration does not state."""
        remedy = "lower seq_len" if length > max(self.probe_lengths) else ""
        refusal = refuse_on_failure(self.settings, f"run on a sequence of {length} tokens", remedy)
        with refusal, torch.no_grad(), evaluation_mode(model), secret_randomness(PROBE_KEY, self.device):
            self.task.loss(model, self._create_batch([length]))

    def check_generation(self, model: Any) -> None:
        """Evaluation generates text after the last step, when a failure would cost the trained model."""
        assert isinstance(self.task, Generation)
        input_ids = self._create_batch([min(self.probe_lengths)] * 2)["input_ids"]
        token_count = min(PROBE_NEW_TOKENS, self.task.position_limit - input_ids.shape[1])
        if token_count < 1:
            input_ids, token_count = input_ids[:, :-1], 1
        with refuse_on_failure(self.settings, "generate text for evaluation"), torch.no_grad(), evaluation_mode(model):
            try:
                self.task.generate_tokens(model, input_ids, token_count)
            except Exception as error:  # some caches do not support beam search
                if is_out_of_memory(error):
                    raise
                set_disabled(model, get_disabled(model) | {GENERATION_CACHE})
                self.task.generate_tokens(model, input_ids, token_count)
