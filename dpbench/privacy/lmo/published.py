"""The parameters that LMO-DP's authors released, by the ε that they are labelled with. No label is a guarantee."""

from dpbench.errors import UsageError, require_choice

# a1, a2, a3, k, θ, λ, low, high
Parameters = tuple[float, float, float, float, float, float, float, float]

TRAINED: dict[float, Parameters] = {  # on GLUE
    0.3: (0.1, 0.1, 0.1, 1, 0.5, 5, 1, 2),
    0.7: (0.1, 0.1, 0.1, 1, 0.5, 5, 5, 6),
    2.0: (0.1, 0.1, 0.2, 2, 1, 5, 7, 8),
    3.0: (0.1, 0.1, 0.9, 2, 1, 5, 2, 3),
}
PLOTTED: dict[float, Parameters] = {  # in the figure that compares the noise with Gaussian noise
    0.3: (0.1, 0.9, 0.1, 1, 7.5, 1, 1, 2),
    0.7: (0.1, 0.9, 0.1, 1, 7.5, 1, 5, 6),
    2.0: (0.1, 0.9, 0.2, 1, 7.5, 1, 8, 9),
    3.0: (0.3, 0.1, 0.3, 2, 3, 5, 8, 9),
}
READINGS = ("rate", "mean")  # of λ: the paper's formula takes it as a rate, and the released sampler as a mean
DELTA = 1e-10


def read(parameters: Parameters, reading: str) -> Parameters:
    """With λ as a rate."""
    a1, a2, a3, k, theta, given, low, high = parameters
    return a1, a2, a3, k, theta, given if reading == "rate" else 1 / given, low, high


def check_released(noise: str, released: float | None, reading: str, has_budget: bool) -> None:
    require_choice("reading", reading, READINGS)
    if released is None:
        return
    if noise != "lmo":
        raise UsageError(f"released={released} names a set of LMO-DP's parameters; add noise=lmo, or drop it")
    if released not in TRAINED:
        raise UsageError(f"no set has the label {released!r}; choose from {', '.join(f'{each:g}' for each in TRAINED)}")
    if has_budget:
        raise UsageError("a released set has its own scale, from which ε follows; drop epsilon and noise_multiplier")
