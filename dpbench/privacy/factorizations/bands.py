"""‖A·C⁻¹‖_F² and its gradient for a banded C, in O(steps · bands²).

A⁻¹ has three bands, so M = C·A⁻¹ is banded, and the error is ‖M⁻¹‖_F²: the total variance of y in My = z. Cut into
blocks, yₖ = Wₖzₖ + Tₖyₖ₋₁, whose covariance follows a recurrence, and so does its adjoint.
A banded matrix is held as [bands, steps], with M[i + j, i] at [j, i].
"""

import numpy as np
from numpy.lib.stride_tricks import as_strided
from scipy.linalg.lapack import dtrtri

from dpbench.privacy.factorizations.kinds import LEAST_BLOCK
from dpbench.privacy.factorizations.workloads import Workload


def energy_and_gradient(band: np.ndarray, workload: Workload) -> tuple[float, np.ndarray]:
    (bands, steps), inverse = band.shape, workload.inverse_bands()
    product = np.zeros((bands + 2, steps))
    for shift in range(min(3, steps)):
        product[shift : shift + bands, : steps - shift] += band[:, shift:] * inverse[shift, : steps - shift]
    energy, outer = _inverse_energy(product)
    gradient = np.zeros_like(band)
    for shift in range(min(3, steps)):
        gradient[:, shift:] += outer[shift : shift + bands, : steps - shift] * inverse[shift, : steps - shift]
    return energy, gradient


def _inverse_energy(band: np.ndarray) -> tuple[float, np.ndarray]:
    bands, steps = band.shape
    size = max(bands - 1, LEAST_BLOCK)
    count = -(-steps // size)
    # Each block of columns, transposed: its diagonal block, then the one below. Steps past the end count for nothing.
    whole = np.zeros((count * size, bands))
    whole[:steps], whole[steps:, 0] = band.T, 1
    real = (np.arange(count * size) < steps).reshape(count, size).astype(float)
    panels = np.zeros((count, size, 2 * size))
    _band_of(panels, bands)[:] = whole.reshape(count, size, bands)

    gains = np.stack([dtrtri(panel[:, :size].T, lower=True)[0] for panel in panels])
    transfers = -gains[1:] @ panels[:-1, :, size:].mT
    covariances, carried = gains @ gains.mT, np.empty_like(transfers)
    for block, transfer in enumerate(transfers):
        carried[block] = transfer @ covariances[block]
        covariances[block + 1] += carried[block] @ transfer.T
    adjoints = real[:, :, None] * np.eye(size)
    for block in reversed(range(count - 1)):
        adjoints[block] += transfers[block].T @ adjoints[block + 1] @ transfers[block]

    pulled = -2 * adjoints @ gains
    panels[:, :, :size], panels[:-1, :, size:] = covariances @ pulled, carried.mT @ pulled[1:]
    panels[-1, :, size:] = 0
    energy = float(np.einsum("kii,ki->", covariances, real))
    return energy, _band_of(panels, bands).reshape(-1, bands)[:steps].T


def _band_of(panels: np.ndarray, bands: int) -> np.ndarray:
    block, row, column = panels.strides
    return as_strided(panels, (*panels.shape[:2], bands), (block, row + column, column))
