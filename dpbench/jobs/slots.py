"""The secret folder in which the same command finds its checkpoint. One process holds it at a time."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from itertools import combinations
from pathlib import Path
from secrets import token_hex
from typing import Any

from dpbench import records, schemas
from dpbench.errors import UsageError
from dpbench.files import OWNER_ONLY, locked, state_dir
from dpbench.settings import Settings

STATE, RUN, LOCK = "state.pt", "run.json", "lock"
ADJUSTABLE = ("memory_limit_gib", "micro_batch_tokens", "device", "shard")  # these may change when a run resumes
# A resumed run may add these. The checkpoint's fingerprints still verify that it reads the same rows and labels.
ADDABLE = ("task.labels", "task.columns", "task.label", "task.encoding", "task.multiline_cells")
# Version 0.1.0 lacked these in model=llama. Pretrained weights come with their own values, so the model is the same.
ADDED_SHAPE_KEYS = ("rms_norm_eps", "rope_parameters.rope_type", "rope_parameters.rope_theta")
RUN_SCHEMA = {
    "settings": {},
    "model_name": schemas.Field("a name", lambda name: isinstance(name, str) and bool(re.fullmatch(r"[\w-]+", name))),
}


@dataclass(frozen=True)
class Slot:
    folder: Path
    identity: dict[str, Any]

    @property
    def state(self) -> Path:
        return self.folder / STATE

    def model_name(self) -> str | None:
        """Of the run that can be resumed, if there is one and its `run.json` is intact."""
        run = _read_run(self.folder) if self.state.exists() else None
        return run["model_name"] if run else None

    def refuse_changed_settings(self) -> None:
        """An unfinished run of the same model, task and mechanism was probably meant to be resumed."""
        for state in self.folder.parent.glob(f"{self.folder.name.partition('-')[0]}-*/{STATE}"):
            with locked(state.with_name(LOCK), wait=False) as idle:
                if idle and state.exists():
                    raise UsageError(
                        f"an unfinished run {self._describe_difference(state.parent)}; resume it with its own command, "
                        "or add ignore_unfinished=true to start another run, which spends its own ε"
                    )

    def _describe_difference(self, directory: Path) -> str:
        if not (run := _read_run(directory)):
            return f"in '{directory}' has other settings, and its {RUN} is missing or damaged"
        earlier = run["settings"]
        changed = [key for key in earlier | self.identity if earlier.get(key) != self.identity.get(key)]
        return f"has other settings ({', '.join(changed)}), listed in '{directory / RUN}'"

    def begin(self, stem: str) -> str:
        """Returns a new name for the model, so that an earlier one lasts until its record has been replaced."""
        name = f"{stem}-{token_hex(3)}"
        records.write(self.folder / RUN, {"settings": self.identity, "model_name": name}, OWNER_ONLY)
        return name


@contextmanager
def claim_slot(settings: Settings, config: dict[str, Any]) -> Iterator[Slot]:
    """The folder goes once it holds no checkpoint."""
    results = Path(settings.results_dir).expanduser().resolve()
    root = Path(settings.checkpoint_dir or state_dir() / "checkpoints").expanduser().resolve()
    if root.is_relative_to(results):
        raise UsageError(f"checkpoints are secret, and '{root}' is inside results_dir; set checkpoint_dir elsewhere")
    # Without the defaults, so that a release with further settings finds the same folder.
    defaults = records.flatten(asdict(Settings()))
    given = records.flatten(config).items()
    identity = {key: value for key, value in given if key not in ADJUSTABLE and value != defaults.get(key)}
    family = records.digest([str(results), settings.model.name, settings.task.name, settings.mech])
    identities = [identity] if settings.ignore_unfinished else _list_resumable_identities(identity)
    slots = [Slot(root / f"{family}-{records.digest(candidate)}", candidate) for candidate in identities]
    slot = next((candidate for candidate in slots if candidate.state.exists()), slots[0])
    with locked(slot.folder / LOCK, wait=False) as free:
        if not free:
            print("dpbench: waiting for another process that has the same run", file=sys.stderr, flush=True)
    with locked(slot.folder / LOCK):
        for draft in slot.folder.glob(".*.tmp"):  # of a process that was killed
            draft.unlink()
        try:
            yield slot
        finally:
            if not slot.state.exists():
                (slot.folder / RUN).unlink(missing_ok=True)
                (slot.folder / LOCK).unlink()
                with suppress(OSError):  # a process that waited may have taken it already
                    slot.folder.rmdir()


def _list_resumable_identities(identity: dict[str, Any]) -> list[dict[str, Any]]:
    """`identity` first, then `identity` without each subset of the settings that a resumed run may add."""
    shape_keys = [f"model.shape.{key}" for key in ADDED_SHAPE_KEYS] if identity.get("model.pretrained") else []
    addable = [key for key in (*ADDABLE, *shape_keys) if key in identity]
    subsets = [subset for size in range(len(addable) + 1) for subset in combinations(addable, size)]
    return [{key: value for key, value in identity.items() if key not in subset} for subset in subsets]


def _read_run(directory: Path) -> dict[str, Any] | None:
    """None if the file is missing or damaged. The directory's name alone identifies the settings of a checkpoint."""
    try:
        run = records.read_json(directory / RUN, remedy="")
    except UsageError:
        return None
    return None if schemas.find_violation(run, RUN_SCHEMA) else run
