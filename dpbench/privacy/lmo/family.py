"""Laplace noise X whose inverse scale Y is fresh for each coordinate. With M(t) = E e^(tY), P(|X| > x) = M(−x)."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import exprel, ndtri

# Distances, in units of 1 / E Y. Over their logarithm, the trapezoid rule converges geometrically.
STRIDE = 0.2
NODES = np.exp(np.arange(-25, 40, STRIDE))
KAPPA_NODES = np.append(0, np.geomspace(1e-3, 1e4, 2048))
ROUNDING = 1e-9


@dataclass(frozen=True)
class Mixture:
    """Y = gamma · Gamma(shape) + exponential · Exponential + floor + width · Uniform, of standard draws.

    These five numbers are all that the paper's eight decide. `log_mgf` and `tilted` also take arrays of them.
    """

    gamma: Any = 0.0
    shape: Any = 1.0
    exponential: Any = 0.0
    floor: Any = 0.0
    width: Any = 0.0

    @classmethod
    def from_paper(cls, a1: Any, a2: Any, a3: Any, k: Any, theta: Any, rate: Any, low: Any, high: Any) -> "Mixture":
        return cls(a1 * theta, k, a2 / rate, a3 * low, a3 * (high - low))

    def scaled(self, factor: float) -> "Mixture":
        """That of factor · X."""
        terms = ("gamma", "exponential", "floor", "width")
        return replace(self, **{name: getattr(self, name) / factor for name in terms})

    def log_mgf(self, t: Any) -> Any:
        """log M(t), which is ∞ from t = 1 / max(gamma, exponential) on."""
        inside = t * np.maximum(self.gamma, self.exponential) < 1
        t = np.where(inside, t, 0)
        uniform = t * self.floor + np.maximum(t * self.width, 0) + np.log(exprel(-np.abs(t * self.width)))
        return np.where(
            inside, uniform - self.shape * np.log1p(-self.gamma * t) - np.log1p(-self.exponential * t), np.inf
        )

    def tilted(self, x: Any) -> tuple[Any, Any]:
        """M′(−x) / M(−x) and M″(−x) / M′(−x), for x ≥ 0: the hazard rate of |X|, and the score −f′ / f."""
        gamma, exponential = (scale / (1 + scale * x) for scale in (self.gamma, self.exponential))
        s = self.width * x
        small, safe = s < 0.01, np.maximum(s, 0.01)
        odds = np.exp(-safe) / -np.expm1(-safe)
        uniform_mean = np.where(small, 1 / 2 - s / 12 + s**3 / 720, 1 / safe - odds)
        uniform_variance = np.where(small, 1 / 12 - s**2 / 240, safe**-2 - odds * (1 + odds))
        mean = self.shape * gamma + exponential + self.floor + self.width * uniform_mean
        return mean, mean + (self.shape * gamma**2 + exponential**2 + self.width**2 * uniform_variance) / mean

    def tail(self, x: Any) -> Any:
        """P(X > x)"""
        beyond = np.exp(self.log_mgf(-np.abs(x))) / 2
        return np.where(x < 0, 1 - beyond, beyond)

    def log_density(self, x: Any) -> Any:
        return self.log_mgf(-np.abs(x)) + np.log(self.tilted(np.abs(x))[0] / 2)

    @property
    def mean_rate(self) -> float:
        """E Y"""
        return float(self.tilted(0.0)[0])

    def absolute_moment(self, power: int) -> float:
        tail_power = self.shape * bool(self.gamma) + bool(self.exponential) + bool(self.width)
        if not self.floor and tail_power <= power:
            return math.inf
        x = NODES / self.mean_rate
        return float(STRIDE * (power * x**power * 2 * self.tail(x)).sum())

    @property
    def std(self) -> float:
        return math.sqrt(self.absolute_moment(2))

    @property
    def information(self) -> float:
        """Fisher's, for a shift. Spread over many coordinates, a shift costs what it does at σ = 1 / √information."""
        x = NODES / self.mean_rate
        return float(STRIDE * (2 * x * np.exp(self.log_density(x)) * self.tilted(x)[1] ** 2).sum())

    @property
    def kappa(self) -> float:
        """An upper bound on κ = sup (f(0) − f(x)) / φ(Φ⁻¹(a)), where a = P(0 < X < x). A shift Δ is κ‖Δ‖₂-GDP.

        Both sides of the fraction are concave in a. Between two nodes the upper one is below its tangent and the lower
        one above its chord, and a ratio of two lines is largest at an end.
        """
        x = KAPPA_NODES / self.mean_rate
        log_tails, (hazards, scores) = self.log_mgf(-x), self.tilted(x)
        masses = np.append(-np.expm1(log_tails) / 2, 0.5)
        tangents = (self.mean_rate - np.exp(log_tails) * hazards) / 2 + scores * np.diff(masses)
        normal = np.exp(-(ndtri(masses[1:]) ** 2) / 2) / math.sqrt(2 * math.pi)
        return float((tangents / normal).max()) * (1 + ROUNDING)
