"""The LMO noise of a plan."""

from dataclasses import asdict
from typing import Any, NamedTuple

from dpbench.privacy.lmo.family import Mixture
from dpbench.privacy.lmo.published import TRAINED, read
from dpbench.privacy.lmo.search import least_noise


class Shape(NamedTuple):
    """`unit` has κ ≤ 1, so σ times it is at least as private as Gaussian noise of deviation σ, in every use."""

    unit: Mixture
    released: float | None = None
    reading: str | None = None

    def facts(self, scale: float) -> dict[str, Any]:
        drawn = {"noise_std": scale * self.unit.std, "mixture": asdict(self.unit.scaled(scale)) if scale else None}
        return drawn | ({"paper_label": self.released, "reading": self.reading} if self.released else {})


def choose_shape(released: float | None, reading: str) -> tuple[Shape, float | None]:
    """And the σ of a released set. Otherwise the plan calibrates one."""
    if released is None:
        return Shape(least_noise().scaled(least_noise().kappa)), None
    mixture = Mixture.from_paper(*read(TRAINED[released], reading))
    return Shape(mixture.scaled(mixture.kappa), released, reading), 1 / mixture.kappa
