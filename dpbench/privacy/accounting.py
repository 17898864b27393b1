"""Upper bounds on ε for a run of Poisson-sampled Gaussian steps, and the noise that meets a target."""

import logging
import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from dpbench.errors import UsageError

LEAST_NOISE, MOST_NOISE = 0.01, 1e6
# A generous allowance for one step's rounding. Composing by FFT leaves that in every probability, so δ must be larger.
ROUNDING = 1e-14
MOST_GRID_POINTS = 2**18
BLOCK = 20_000  # steps


class Bound(NamedTuple):
    epsilon: float
    accountant: str


@cache
def gaussian_bound(noise_multiplier: float, rate: float, steps: int, delta: float) -> Bound:
    """ε of `steps` Gaussian releases of sensitivity 1, each of which holds an example with probability `rate`."""
    if steps == 0:
        return Bound(0.0, "none")
    if noise_multiplier < LEAST_NOISE:
        return Bound(math.inf, "none")
    # Sampling can only help, so the bound for a rate of 1 holds at every rate.
    unsampled = Bound(_one_release(noise_multiplier / math.sqrt(steps), delta), "analytic Gaussian")
    if rate == 1:
        return unsampled
    return min(unsampled, (_by_rdp if delta < ROUNDING * steps else _by_pld)(noise_multiplier, rate, steps, delta))


def _by_pld(noise_multiplier: float, rate: float, steps: int, delta: float) -> Bound:
    from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism

    grid = _grid(noise_multiplier, rate, steps)
    step = from_gaussian_mechanism(noise_multiplier, value_discretization_interval=grid, sampling_prob=rate)
    if steps <= BLOCK:
        run = step.self_compose(steps)
    else:  # in one go, dp-accounting first computes (number of losses) ** steps as a whole number
        blocks, rest = divmod(steps - 1, BLOCK)
        run = step.self_compose(BLOCK).self_compose(blocks).compose(step.self_compose(rest + 1))
    return Bound(float(run.get_epsilon_for_delta(delta)), "PLD")


def _by_rdp(noise_multiplier: float, rate: float, steps: int, delta: float) -> Bound:
    import dp_accounting as dp

    orders = [1 + tenths / 10 for tenths in range(5, 100)] + sorted({round(11 * 1.1**k) for k in range(60)})
    logging.getLogger("absl").setLevel(logging.ERROR)  # it warns of each order that it leaves out, which is safe
    step = dp.rdp.RdpAccountant(orders).compose(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise_multiplier)))
    # A divergence that rounds to zero or below would be read as ε = 0.
    divergences = steps * (step.rdp.clip(min=0) + ROUNDING)
    return Bound(float(dp.rdp.compute_epsilon(orders, divergences, delta)[0]), "RDP")


def _grid(noise_multiplier: float, rate: float, steps: int) -> float:
    """Spacing of the privacy losses. Every spacing gives an upper bound (Doroshenko et al., 2022, Connect the Dots).

    It is fine beside one step's spread, to be tight, and coarse beside the range of losses, to bound memory.
    """
    precision = noise_multiplier**-2
    spread = rate * math.sqrt(math.expm1(min(precision, 50)))
    step_range = precision / 2 + 10 / noise_multiplier
    run_range = steps * min(spread**2, rate * precision) / 2
    return max(min(spread / 40, 1e-3), (step_range + run_range) / MOST_GRID_POINTS)


def _one_release(sigma: float, delta: float) -> float:
    """Inverts δ(ε) = Φ(1/2σ − εσ) − e^ε·Φ(−1/2σ − εσ) (Balle and Wang, 2018, Theorem 8), rounding up."""
    from scipy.special import log_ndtr

    def meets(epsilon: float) -> bool:
        first = log_ndtr(0.5 / sigma - epsilon * sigma)
        second = epsilon + log_ndtr(-0.5 / sigma - epsilon * sigma)
        return second >= first or first + math.log(-math.expm1(second - first)) <= math.log(delta)

    return least(meets, 0.5 / sigma**2 + math.sqrt(-2 * math.log(delta)) / sigma, 1e-9)


def least(meets: Callable[[float], bool], high: float, precision: float) -> float:
    """By bisection, the least ε that was seen to meet a condition, or else `high`, which must be known to."""
    if meets(0):
        return 0.0
    low = 0.0
    while high - low > precision * high:
        middle = (low + high) / 2
        low, high = (low, middle) if meets(middle) else (middle, high)
    return high


def calibrate(epsilon_at: Callable[[float], float], target: float) -> float:
    """The least noise multiplier, to about 0.01%, at which `epsilon_at` was seen to be at most `target`."""
    from scipy.optimize import brentq

    enough: list[float] = []

    def excess(log_noise: float) -> float:
        epsilon = epsilon_at(math.exp(log_noise))
        if epsilon <= target:
            enough.append(math.exp(log_noise))
        return math.log(min(max(epsilon / target, 1e-9), 1e9))

    near = 0.0
    too_little = excess(near) > 0
    stride = math.log(2) if too_little else -math.log(2)
    while (excess(near + stride) > 0) == too_little:
        near += stride
        if near > math.log(MOST_NOISE):
            raise UsageError(
                f"no noise multiplier up to {MOST_NOISE:g} reaches ε={target:g}; raise epsilon, or take fewer steps"
            )
    brentq(excess, near, near + stride, xtol=1e-4)
    return min(enough)
