"""Relates a training run's (ε, δ) to those of the earlier runs on its initial weights and on its data."""

from pathlib import Path
from typing import Any

from dpbench.jobs.history import DataHistory
from dpbench.models.lineage import compose_privacy, find_earlier_runs
from dpbench.privacy.composition import RunBudget, compose_runs
from dpbench.privacy.rounding import format_guarantee
from dpbench.settings import Settings


class PrivacySpending:
    """Reads and validates all that it needs on construction, which is before the first step."""

    def __init__(self, settings: Settings, fingerprint: str) -> None:
        self._history = DataHistory(settings, fingerprint)
        self._history.import_records(Path(settings.results_dir).expanduser())
        known_data = {run.id: run.data for run in self._history.list_runs()}
        self._model_runs = [
            run._replace(data=run.data or known_data.get(run.id)) for run in find_earlier_runs(settings.model)
        ]

    def register_run(self, run: RunBudget) -> None:
        """Must precede any output that depends on the trained weights. It charges all the planned steps."""
        self._history.add_run(run)

    def describe_earlier_runs(self, run: RunBudget) -> list[str]:
        """Lines to print before `run` takes its first step."""
        lines = []
        if self._model_runs:
            lines.append("the initial weights were trained by dpbench:")
            for earlier in self._model_runs:
                data = "the same data" if earlier.data == run.data else "data whose overlap with this data is unknown"
                lines.append(f"  run {earlier.id}: {format_guarantee(earlier.epsilon, earlier.delta)}, on {data}")
            total = format_guarantee(*compose_runs([*self._model_runs, run]))
            lines.append(f"  the saved model's guarantee is the total with this run: {total}")
            if any(earlier.data != run.data for earlier in self._model_runs):
                lines[-1] += ", which holds even if the data is the same"
        if data_runs := self._list_other_runs(run):
            same_count = sum(earlier.data == run.data for earlier in data_runs)
            unknown_count = len(data_runs) - same_count
            total = format_guarantee(*compose_runs([*data_runs, run]))
            if same_count and not unknown_count:
                lines.append(f"this data was trained on before, by {_format_run_count(same_count)}")
            elif same_count:
                lines.append(
                    f"this data was trained on before, by {_format_run_count(same_count)}, "
                    f"and possibly by {unknown_count} more (unknown overlap)"
                )
            else:
                lines.append(
                    f"this data may have been trained on before, by {_format_run_count(unknown_count)} "
                    "with the same task.path or on the initial weights (unknown overlap)"
                )
            lines[-1] += f"; the total with this run is {total}"
        return lines

    def get_record_fields(self, run: RunBudget, privacy: dict[str, Any]) -> dict[str, Any]:
        """`privacy` describes `run` alone. The total includes the runs that were concurrent with it."""
        data_runs = [*self._list_other_runs(run), run]
        epsilon, delta = compose_runs(data_runs)
        return {
            "privacy": compose_privacy(privacy, self._model_runs, run),
            "run": {"id": run.id, "data": run.data},
            "data_total": {"epsilon": epsilon, "delta": delta, "run_count": len(data_runs)},
        }

    def _list_other_runs(self, run: RunBudget) -> list[RunBudget]:
        model_run_ids = {earlier.id for earlier in self._model_runs}
        data_runs = [other for other in self._history.list_runs() if other.id != run.id]
        return [*self._model_runs, *(other for other in data_runs if other.id not in model_run_ids)]


def _format_run_count(count: int) -> str:
    return "1 run" if count == 1 else f"{count} runs"
