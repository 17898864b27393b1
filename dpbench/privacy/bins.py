"""An upper bound on ε under balls-in-bins sampling, by Monte Carlo. docs/correlated-noise.md has the argument.

The run is dominated by P = meanᵢ N(mᵢ, σ²I) against Q = N(0, σ²I), in both directions, where mᵢ sums the columns of
|C| at bin i's steps (Choquette-Choo et al., 2025, Near Exact Privacy Amplification for Matrix Mechanisms).
Below, ℓᵢ is the log of N(mᵢ, σ²I) / Q, and L = log meanᵢ exp ℓᵢ is the privacy loss.
"""

import math
import secrets
from collections.abc import Callable
from functools import cached_property

import numpy as np
from scipy.special import log_ndtr, logsumexp, rel_entr

from dpbench.privacy.accounting import Bound, gaussian_bound, least

FAILURE_SHARE = 0.01  # of δ, which pays for the chance that the samples mislead
# Calibration and the choice of bands look at the same samples many times. They must hold for all that could be asked:
# a grid of fewer than 2¹⁵ noise multipliers, for each of up to 2¹⁰ band counts.
GRID, QUESTIONS = 1.001, 2**25
DRAWS, ROUGH_DRAWS, MOST_SAMPLES, BLOCK = 2**25, 2**21, 2**21, 2**17
ENTROPY = secrets.randbits(128)  # one for the process, so that asking twice gives one answer


def _factor_gram(gram: np.ndarray) -> np.ndarray:
    """A matrix R with RᵀR = `gram`. Cholesky is far faster than an eigendecomposition, but needs full rank."""
    try:
        return np.linalg.cholesky(gram, upper=True)
    except np.linalg.LinAlgError:  # as with more bins than steps
        values, vectors = np.linalg.eigh(gram)
        return (vectors * np.sqrt(values.clip(min=0))).T


class BinsAccountant:
    """`means` [steps, bins] are in units of the sensitivity. A `rough` accountant only estimates, to rank choices."""

    def __init__(self, means: np.ndarray, rough: bool = False) -> None:
        self._gram, self._rough = means.T @ means, rough
        self._gram_mean = self._gram.mean()
        self._bounds: dict[tuple[int, float], Bound] = {}

    def bound(self, noise_multiplier: float, steps: int, delta: float) -> Bound:
        """That of the whole run, once any step has been taken."""
        unamplified = gaussian_bound(noise_multiplier, 1.0, min(steps, 1), delta)
        if not 0 < unamplified.epsilon < math.inf:
            return unamplified
        place = math.floor(math.log(noise_multiplier, GRID))  # less noise than there is, which is safe
        if (place, delta) not in self._bounds:
            self._bounds[place, delta] = Bound(self._epsilon(GRID**place, delta), "Monte Carlo")
        return min(unamplified, self._bounds[place, delta])

    def _epsilon(self, sigma: float, delta: float) -> float:
        unamplified = gaussian_bound(sigma, 1.0, 1, delta).epsilon
        if not 0 < unamplified < math.inf:
            return math.inf
        # The tilt that suits the ε expected. It may not depend on the samples.
        tilt = max(1.0, 0.5 + sigma**2 * max(unamplified - math.log(len(self._gram)), unamplified / 2))
        removal = self._removal(sigma, tilt, delta)

        def meets(epsilon: float) -> bool:
            return self._addition_delta(sigma, epsilon) <= delta and removal(epsilon)

        return least(meets, unamplified, 1e-4) if meets(unamplified) else math.inf

    def _addition_delta(self, sigma: float, epsilon: float) -> float:
        """E_Q (1 − e^(ε + L))₊ ≤ E_Q (1 − e^(ε + mean ℓ))₊ by Jensen's inequality, and mean ℓ is normal."""
        mean, spread = self._gram.diagonal().mean() / (2 * sigma**2), math.sqrt(self._gram_mean) / sigma
        first = log_ndtr((mean - epsilon) / spread)
        second = epsilon - mean + spread**2 / 2 + log_ndtr((mean - epsilon) / spread - spread)
        return math.exp(first) * -math.expm1(min(second - first, 0))

    def _removal(self, sigma: float, tilt: float, delta: float) -> Callable[[float], bool]:
        """Whether E_P (1 − e^(ε − L))₊ is shown to be within δ, by samples from R ∝ Q · meanᵢ exp(tilt · ℓᵢ)."""
        squares = self._gram.diagonal() / sigma**2
        log_masses = tilt * (tilt - 1) * squares / 2
        log_total = float(logsumexp(log_masses) - math.log(len(squares)))
        losses, tilted = self._sample(sigma, tilt, np.exp(log_masses - logsumexp(log_masses)))

        def within(epsilon: float) -> bool:
            # R / Q ≥ e^(tilt · L) / total, so no sample's term (P − e^ε·Q)₊ / R exceeds this.
            peak = float(rel_entr(tilt - 1, 1) - rel_entr(tilt, 1))
            log_most = log_total - (tilt - 1) * epsilon + peak
            over = losses > epsilon
            terms = np.exp(losses[over] - tilted[over] + log_total - log_most) * -np.expm1(epsilon - losses[over])
            seen = terms.sum() / len(losses)
            allowed = math.exp(min(0, math.log((1 - FAILURE_SHARE) * delta) - log_most))
            # Hoeffding's bound, in its form with the divergence, for terms in [0, 1].
            surprise = len(losses) * (rel_entr(seen, allowed) + rel_entr(1 - seen, 1 - allowed))
            return seen < allowed and (self._rough or surprise >= math.log(QUESTIONS / (FAILURE_SHARE * delta)))

        return within

    @cached_property
    def _draws(self) -> tuple[np.ndarray, np.ndarray]:
        """For each sample, a uniform number and the ⟨mᵢ, z⟩ of a standard normal z. Every σ uses the same draws."""
        generator, bin_count = np.random.default_rng([ENTROPY, self._rough]), len(self._gram)
        sample_count = min(MOST_SAMPLES, (ROUGH_DRAWS if self._rough else DRAWS) // bin_count)
        uniforms, root = generator.random(sample_count), _factor_gram(self._gram).astype(np.float32)
        root[np.abs(root) < np.finfo(np.float32).tiny] = 0  # subnormal operands slow the multiplication down
        projections = generator.standard_normal((sample_count, bin_count), dtype=np.float32)
        for block in _split_rows(projections):
            projections[block] = projections[block] @ root
        return uniforms, projections

    def _sample(self, sigma: float, tilt: float, chances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """L and log meanᵢ exp(tilt · ℓᵢ), for each sample."""
        uniforms, projections = self._draws
        bins = np.searchsorted(chances.cumsum()[:-1], uniforms, side="right")
        centres = ((tilt * self._gram - self._gram.diagonal() / 2) / sigma**2).astype(np.float32)
        found = np.empty((2, len(bins)))
        for block in _split_rows(projections):
            each = centres[bins[block]]
            each += projections[block] / sigma
            largest = each.max(1)
            each -= largest[:, None]
            for row, power in zip(found, (1.0, tilt)):
                row[block] = power * largest.astype(float) + np.log(np.exp(power * each).mean(1))
        return found[0], found[1]


def _split_rows(matrix: np.ndarray) -> list[slice]:
    """Blocks of rows that fit the CPU's cache."""
    row_count = max(256, BLOCK // matrix.shape[1])
    return [slice(start, start + row_count) for start in range(0, len(matrix), row_count)]
