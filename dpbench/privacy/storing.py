"""A plan as plain data. Planning again could choose other bands, another optimum or other Monte Carlo samples."""

from dataclasses import asdict, fields
from typing import Any

import numpy as np

from dpbench.privacy.accounting import Bound
from dpbench.privacy.factorizations.factorize import Factorization
from dpbench.privacy.factorizations.sensitivity import Pattern
from dpbench.privacy.factorizations.strategies import Banded, BandedInverse, BandedToeplitz, Buffered
from dpbench.privacy.factorizations.workloads import Workload
from dpbench.privacy.lmo.family import Mixture
from dpbench.privacy.lmo.shapes import Shape
from dpbench.privacy.planning import Plan
from dpbench.privacy.samplers import BallsInBins, Fixed, Poisson

# These names, and the fields of these classes, are part of the checkpoints' format.
FORMS = {
    "poisson": Poisson,
    "fixed": Fixed,
    "balls-in-bins": BallsInBins,
    "banded": Banded,
    "banded-inverse": BandedInverse,
    "banded-toeplitz": BandedToeplitz,
    "buffered": Buffered,
    "workload": Workload,
}
NUMBERS = ("examples", "batch_size", "steps", "noise_multiplier", "delta", "regenerate")


def store_plan(plan: Plan) -> dict[str, Any]:
    shaped = plan.factorization
    epsilon, accountant = plan.accountant(plan.noise_multiplier, plan.steps, plan.delta)
    return {name: getattr(plan, name) for name in NUMBERS} | {
        "sampler": _stored(plan.sampler),
        "factorization": shaped
        and [shaped.kind, _stored(shaped.strategy), _stored(shaped.workload), [*shaped.pattern]],
        "lmo": plan.lmo and [asdict(plan.lmo.unit), plan.lmo.released, plan.lmo.reading],
        "bound": [float(epsilon), accountant],
    }


def restore_plan(stored: dict[str, Any]) -> Plan:
    sampler, factorization, lmo = _restored(stored["sampler"]), None, None
    if stored["factorization"]:
        kind, strategy, workload, pattern = stored["factorization"]
        factorization = Factorization(kind, _restored(strategy), _restored(workload), Pattern(*pattern))
    if stored["lmo"]:
        unit, released, reading = stored["lmo"]
        lmo = Shape(Mixture(**unit), released, reading)

    def certified(noise_multiplier: float, steps: int, delta: float) -> Bound:
        return Bound(*stored["bound"]) if steps else Bound(0.0, "none")

    accountant = certified if isinstance(sampler, BallsInBins) else sampler.accountant(factorization)
    numbers = {name: stored[name] for name in NUMBERS}
    return Plan(**numbers, sampler=sampler, factorization=factorization, lmo=lmo, accountant=accountant)


def _stored(value: Any) -> list[Any]:
    (form,) = (name for name, each in FORMS.items() if type(value) is each)
    return [form, {field.name: np.asarray(getattr(value, field.name)).tolist() for field in fields(value)}]


def _restored(stored: list[Any]) -> Any:
    form, values = stored
    return FORMS[form](**{name: np.array(each) if isinstance(each, list) else each for name, each in values.items()})
