"""`job=train`: trains under a plan, evaluates, and saves the model."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

from dpbench.errors import UsageError
from dpbench.jobs.inputs import fingerprints, get_recorded_fingerprint
from dpbench.jobs.mechanism import make_summer, plan_options
from dpbench.jobs.rates import group_options, sgd_per_adamw
from dpbench.jobs.resumption import check_labels, get_run_id, needs_legacy_data
from dpbench.jobs.spending import PrivacySpending
from dpbench.jobs.workload import Workload, count_parameters
from dpbench.measure.memory import peak_memory
from dpbench.models.loading import start_training
from dpbench.models.saving import save
from dpbench.privacy import planning
from dpbench.privacy.composition import RunBudget
from dpbench.privacy.factorizations.kinds import takes_schedule
from dpbench.privacy.keys import Key
from dpbench.privacy.storing import restore_plan, store_plan
from dpbench.settings import Settings
from dpbench.training import ranks
from dpbench.training.checkpoints import Checkpoints, read_state, restore
from dpbench.training.trainer import Trainer

SHOWN_LABELS = 20
UNIT_OF_PRIVACY = "example"
OWN_BATCHES, MOST_OWN_BATCH_SIZE = 10, 1000  # a user's data has no recipe for the batch


def train(settings: Settings, model_dir: Path, checkpoint: Path) -> dict[str, Any]:
    run = Run(settings, checkpoint)
    run.take_steps()
    return run.finish(model_dir)


def format_data_description(description: dict[str, Any]) -> str:
    """Formats the result of `Workload.describe_data`. Names are shown by `repr`, which escapes control characters."""
    lines = []
    if description["columns"]:
        lines.append(f"input columns: {description['columns']}")
    if description["label_column"]:
        lines.append(f"label column: {description['label_column']!r}")
    if labels := description["labels"]:
        omitted = f" and {len(labels) - SHOWN_LABELS} more" if len(labels) > SHOWN_LABELS else ""
        lines.append(f"{len(labels)} labels, which count as public: {labels[:SHOWN_LABELS]}{omitted}")
    lines.append(f"unit of privacy: one {UNIT_OF_PRIVACY} (a row or an image)")
    lines.append(f"format: {description['format']}")
    return "\n".join(lines)


class Run:
    def __init__(self, settings: Settings, checkpoint: Path) -> None:
        self.settings, self.first = settings, ranks.rank() == 0
        self.curve: list[dict[str, float]] = []
        self.seconds: dict[str, float] = Counter()  # type: ignore[assignment]
        with self._timing("loading_s"):
            self.legacy_data = ranks.from_first(self.first and needs_legacy_data(checkpoint))
            self.workload = workload = Workload(settings, self.legacy_data)
            inputs = fingerprints(workload) | {"kind of device": workload.device.type}  # each has its own generator
            if not ranks.agree(inputs):
                raise UsageError("the processes read different data or weights; give every machine the same files")
            state = read_state(checkpoint, inputs) if self.first else None
            self.run_id = get_run_id(state)
            if self.first:
                self.fingerprint = get_recorded_fingerprint(settings, inputs["train"])
                self.spending = PrivacySpending(settings, self.fingerprint)
            rows, self.held_rows = workload.rows(evaluation=False), workload.rows(evaluation=True)
            batch_size = settings.batch_size or min(MOST_OWN_BATCH_SIZE, max(1, len(rows) // OWN_BATCHES))
            planning.count_steps(len(rows), batch_size, settings.steps, settings.epochs)
            examples, self.held = workload.examples(rows), self.held_rows and workload.examples(self.held_rows)
            self.network = workload.load()
        self.labels = list(workload.head.labels or []) if settings.task.path else []
        if state:
            check_labels(state, self.labels, self.network.module)
        self.data_description = workload.describe_data()
        model, self.sizes = self.network.module, count_parameters(self.network)
        self.tuned = {parameter for parameter in model.parameters() if parameter.requires_grad}
        if settings.tuning.full_share:
            model.requires_grad_(True)

        key = None if settings.privacy.key is None else Key(settings.privacy.key.encode())
        with self._timing("planning_s"):
            stored = (
                (state["plan"] if state else store_plan(self._plan(len(rows), batch_size, key))) if self.first else {}
            )
            self.plan = restore_plan(ranks.from_first(stored))
        self.full_steps = round(settings.tuning.full_share * self.plan.steps)
        if not self.full_steps:
            self._narrow()
        self.factor = sgd_per_adamw(settings, self.plan, count_parameters(self.network)["trainable_parameters"])
        summer = make_summer(settings, model)
        self.findings = workload.check(summer) | {"lr_factor": self.factor, "processes": ranks.count()}
        options = {name: getattr(settings, name) for name in ("precision", "micro_batch_tokens", "cuda_graphs")}
        optimizer = workload.optimizer(model)
        self.trainer = Trainer(summer, workload.task.loss, examples, self.plan, optimizer, key=key, **options)
        self.trainer.update.frozen_may_change = False
        self.checkpoints = Checkpoints(checkpoint, self.trainer, inputs, settings.checkpoint_every)
        if shared := ranks.from_first(state and state | {"noise": None}):  # the first rank alone draws the noise
            self._resume(state or shared)

    def _plan(self, examples: int, batch_size: int, key: Key | None) -> planning.Plan:
        settings = self.settings
        steps = planning.count_steps(examples, batch_size, settings.steps, settings.epochs)
        if key:
            from dpbench.privacy import bins

            bins.ENTROPY = int(key.child("accountant").words(1)[0])
        return planning.plan(
            examples=examples,
            batch_size=batch_size,
            steps=settings.steps,
            epochs=settings.epochs,
            schedule=(takes_schedule(settings.noise.kind, steps) and settings.optimizer.schedule) or "constant",
            max_buffers=self.workload.max_buffers(self.network.module),
            **plan_options(settings),
        )

    def _resume(self, state: dict[str, Any]) -> None:
        if 0 < self.full_steps < state["steps_taken"]:
            self._begin_second_phase()
        restore(self.trainer, state)
        self.curve = state["progress"]["curve"]
        self.seconds.update(state["progress"]["seconds"])

    def take_steps(self) -> None:
        settings, plan, trainer = self.settings, self.plan, self.trainer
        console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True, quiet=not self.first)
        console.print(format_data_description(self.data_description))
        console.print(self._summary())
        if self.first:
            for line in self.spending.describe_earlier_runs(self._get_budget()):
                console.print(line)
        start = trainer.steps_taken
        # How long the steps take depends on the batches drawn, so a log of a run on sensitive data goes without.
        times = [TimeElapsedColumn(), TimeRemainingColumn()] * (console.is_terminal or not settings.sensitive)
        columns: list[Any] = ["training", BarColumn(), MofNCompleteColumn(), *times]
        with Progress(*columns, console=console, refresh_per_second=1, speed_estimate_period=600) as progress:
            bar = progress.add_task("", total=plan.steps, completed=start)
            for step in range(start, plan.steps + 1):
                scored = step % (settings.eval_every or plan.steps) == 0 or step == plan.steps
                # Before any score too, so that no step whose result has been shown is ever taken again.
                if self.first and step > start and (scored or self.checkpoints.due()):
                    identity = {"run_id": self.run_id, "labels": self.labels, "legacy_data": self.legacy_data}
                    self.checkpoints.write({"curve": self.curve, "seconds": dict(self.seconds), **identity})
                if self.first and scored and step > 0:  # the last step is always scored, so this precedes saving
                    self.spending.register_run(self._get_budget())
                if scored and self.held:
                    scores = self._score(self.workload.task.evaluate, self.held, "evaluation_s")
                    self.curve.append({"step": step, **scores})
                    console.print(f"step {step}: " + ", ".join(f"{name} {each:.4f}" for name, each in scores.items()))
                if step < plan.steps:
                    self._step(step)
                    progress.advance(bar)

    def _get_budget(self) -> RunBudget:
        """Of all the planned steps. A given key voids the guarantee."""
        epsilon = self.plan.epsilon if self.settings.privacy.key is None else math.inf
        return RunBudget(self.run_id, self.fingerprint, float(epsilon), self.plan.delta)

    def _step(self, step: int) -> None:
        if self.full_steps and step == self.full_steps:
            self._begin_second_phase()
        for group in self.trainer.update.optimizer.param_groups:
            group |= group_options(self.settings, step, self.plan.steps, self.full_steps, self.factor)
        with self._timing("train_s"):
            self.trainer.step()
            torch.get_device_module(self.workload.device).synchronize()

    def finish(self, model_dir: Path) -> dict[str, Any]:
        settings, workload, plan = self.settings, self.workload, self.plan
        memory, loader = peak_memory(workload.device), None
        scores: dict[str, Any] = {
            name: each for last in self.curve[-1:] for name, each in last.items() if name != "step"
        }
        if self.held_rows:
            scores |= self._score(workload.task.score_outputs, self.held_rows, "generation_s")
        fields = {"privacy": self.trainer.privacy | {"unit": UNIT_OF_PRIVACY}}
        if self.first:
            fields = self.spending.get_record_fields(self._get_budget(), fields["privacy"])
            run_fields = {name: fields[name] for name in ("privacy", "run")}
            whole = workload.whole(self.network)
            loader = save(whole, settings.model, settings.tuning, workload.reader, run_fields, model_dir)
        train_s = self.seconds["train_s"]
        rates = {"step_s": train_s / plan.steps, "examples_per_s": plan.sampler.mean_batch_size * plan.steps / train_s}
        costs = {} if settings.sensitive else dict(self.seconds) | rates | memory
        if replays := self.trainer.update.replays:
            self.findings["without_graphs"] = replays.refusal
        evaluated = {"eval_examples": len(self.held_rows or ()), "curve": self.curve}
        return {
            "metrics": scores | costs | self.sizes | self.findings | evaluated,
            **fields,
            "training_data": self.data_description,
            "model_dir": f"{model_dir.parent.name}/{model_dir.name}",
            "model_loader": loader,
        }

    def _score(self, method: Any, data: Any, name: str) -> dict[str, float]:
        model, update = self.network.module, self.trainer.update
        model.eval()
        with self._timing(name), torch.no_grad(), update.computing():
            scores = method(model, data, update.batcher)
        start_training(model)
        return scores

    @contextmanager
    def _timing(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[name] += time.perf_counter() - start

    def _narrow(self) -> None:
        for parameter in self.network.module.parameters():
            parameter.requires_grad_(parameter in self.tuned)

    def _begin_second_phase(self) -> None:
        self._narrow()
        self.trainer.update.optimizer = self.workload.optimizer(self.network.module)

    def _summary(self) -> str:
        plan, sizes, taken = self.plan, self.sizes, self.trainer.steps_taken
        noise = f"LMO noise of deviation {plan.noise_std:.4g} and" if plan.lmo else "noise"
        if plan.factorization and not plan.lmo:
            sampler, kind = plan.sampler.facts()["sampler"], plan.factorization.kind
            noise = f"{sampler} sampling, {kind} with {plan.buffers} buffers and noise"
        notes = {
            "; NOT PRIVATE, since the key was given": self.settings.privacy.key is not None,
            "; no evaluation, without task.eval_path or task.holdout": not self.held,
            f"; resuming after step {taken}": taken,
        }
        return (
            f"{plan.steps} steps of about {plan.batch_size} of {plan.examples} examples, {noise} multiplier "
            f"{plan.noise_multiplier:.4g}, {sizes['trainable_parameters']:,} of {sizes['parameters']:,} parameters, "
            f"for {planning.describe_guarantee(plan)}"
        ) + "".join(note for note, applies in notes.items() if applies)
