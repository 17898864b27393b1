"""How batches are drawn. Each sampler enforces the participation that its own bound assumes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from dpbench.errors import UsageError, require_choice
from dpbench.privacy.accounting import Bound, gaussian_bound
from dpbench.privacy.cipher import draw_integers, draw_permutation
from dpbench.privacy.factorizations.kinds import BANDED
from dpbench.privacy.keys import Key

if TYPE_CHECKING:
    from dpbench.privacy.factorizations.factorize import Factorization

SAMPLERS = ("poisson", "cyclic", "fixed", "balls-in-bins")
REPEATING = ("fixed", "balls-in-bins")
MOST_BINS, MOST_BIN_STEPS = 2**11, 2**26

Accountant = Callable[[float, int, float], Bound]  # of the noise multiplier, the steps taken and δ


@dataclass(frozen=True)
class Poisson:
    """Splits the examples into `parts` once, and samples from each part in turn."""

    examples: int
    batch_size: int
    parts: int = 1
    pcg_partition: bool = False  # of a run that started before a format-1 checkpoint, which must keep its partition

    @property
    def separation(self) -> None:
        """The accountant composes an example's steps, so the sensitivity is that of one."""
        return None

    @property
    def mean_batch_size(self) -> float:
        return self.batch_size

    @property
    def rate(self) -> float:
        return self.batch_size * self.parts / self.examples

    def facts(self) -> dict[str, Any]:
        cyclic = {"sampler": "cyclic", "parts": self.parts} if self.parts > 1 else {}
        return {"sampler": "poisson", "sampling_rate": self.rate} | cyclic

    def sample(self, step: int, key: Key) -> np.ndarray:
        members = _part(self.examples, self.parts, step, key, self.pcg_partition)
        # Whole numbers make the probability exact.
        tickets = draw_integers(key.child("sample", step), self.examples, len(members))
        return members[tickets < self.batch_size * self.parts]

    def accountant(self, factorization: "Factorization | None", rough: bool = False) -> Accountant:
        """With no more bands than parts, an example's steps touch separate rows of C, and compose as DP-SGD's do.

        Choquette-Choo et al., 2023, (Amplified) Banded Matrix Factorization.
        """
        return self._bound

    def _bound(self, noise: float, steps: int, delta: float) -> Bound:
        return gaussian_bound(noise, self.rate, math.ceil(steps / self.parts), delta)


@dataclass(frozen=True)
class _Repeating:
    """Splits the examples into `separation` batches once, and repeats them in order."""

    examples: int
    separation: int
    pcg_partition: bool = False  # as for Poisson

    @property
    def mean_batch_size(self) -> float:
        return self.examples / self.separation


class Fixed(_Repeating):
    """The batches are of equal size, to within one."""

    def facts(self) -> dict[str, Any]:
        return {"sampler": "fixed", "separation": self.separation}

    def sample(self, step: int, key: Key) -> np.ndarray:
        return _part(self.examples, self.separation, step, key, self.pcg_partition)

    def accountant(self, factorization: "Factorization | None", rough: bool = False) -> Accountant:
        """The whole run is one Gaussian release, and its first steps are a part of that."""
        return self._bound

    def _bound(self, noise: float, steps: int, delta: float) -> Bound:
        return gaussian_bound(noise, 1.0, min(steps, 1), delta)


class BallsInBins(_Repeating):
    """Each example picks its batch independently."""

    def facts(self) -> dict[str, Any]:
        return {"sampler": "balls-in-bins", "separation": self.separation}

    def sample(self, step: int, key: Key) -> np.ndarray:
        if self.pcg_partition:
            bins = key.child("bins").make_pcg_generator().integers(self.separation, size=self.examples)
        else:
            bins = draw_integers(key.child("bins"), self.separation, self.examples)
        return np.flatnonzero(bins == step % self.separation)

    def accountant(self, factorization: "Factorization | None", rough: bool = False) -> Accountant:
        from dpbench.privacy.bins import BinsAccountant

        assert factorization
        means = factorization.strategy.periodic_sums(self.separation) / factorization.sensitivity
        return BinsAccountant(means, rough).bound


Sampler = Poisson | Fixed | BallsInBins


def _part(examples: int, parts: int, step: int, key: Key, pcg_partition: bool) -> np.ndarray:
    if parts == 1:
        return np.arange(examples)
    return np.sort(_draw_order(examples, key, pcg_partition)[step % parts :: parts])


@lru_cache(maxsize=1)  # every step of a run needs the same order
def _draw_order(examples: int, key: Key, pcg_partition: bool) -> np.ndarray:
    if pcg_partition:
        return key.child("order").make_pcg_generator().permutation(examples)
    return draw_permutation(key.child("order"), examples)


def choose_sampler(name: str | None, kind: str, batches: int, steps: int) -> str:
    """By default, the one that amplifies privacy for this kind of factorization. An epoch has `batches` steps."""
    bins_fit = batches <= MOST_BINS and batches * steps <= MOST_BIN_STEPS
    if name is None:
        return "cyclic" if kind in BANDED else "balls-in-bins" if bins_fit else "fixed"
    check_sampler(name, kind)
    if name == "balls-in-bins" and not bins_fit:
        raise UsageError(
            f"balls-in-bins takes up to {MOST_BINS} batches an epoch and {MOST_BIN_STEPS:,} batches × steps, "
            f"not {batches} and {batches * steps:,}; raise batch_size, or use sampler=fixed"
        )
    return name


def check_sampler(name: str, kind: str) -> None:
    require_choice("sampler", name, SAMPLERS)
    remedy = "cyclic" if kind in BANDED else "balls-in-bins"
    if name == "poisson" and kind != "identity":
        raise UsageError(f"Poisson amplification does not hold for {kind}'s correlated noise; use sampler={remedy}")
    if name == "cyclic" and kind not in BANDED:
        raise UsageError(
            f"cyclic Poisson accounting needs a banded strategy, which {kind} is not; use sampler={remedy}"
        )


def make_sampler(name: str, examples: int, batch_size: int, bands: int) -> Sampler:
    batches = examples // batch_size
    if name in REPEATING:
        return (Fixed if name == "fixed" else BallsInBins)(examples, batches)
    if bands > batches:
        raise UsageError(
            f"cyclic sampling needs a batch for each band, and the data has {batches}; lower bands={bands}"
        )
    return Poisson(examples, batch_size, bands)
