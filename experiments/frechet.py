"""A Fréchet distance between two sets of images, on principal components of their pixels.

This is not FID, which uses the features of an Inception network. The figures compare only within
one set of real images.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray


class PixelFrechet:
    """Compares images with `real`, along the directions in which the real pixels vary most."""

    def __init__(self, real: NDArray[Any], components: int = 32) -> None:
        rows = real.reshape(len(real), -1).astype(np.float64)
        self._axes = np.linalg.svd(rows - rows.mean(axis=0), full_matrices=False)[2][:components].T
        self._real = self._moments(real)

    def __call__(self, images: NDArray[Any]) -> float:
        if not np.isfinite(images).all():
            return float("nan")
        (mean_a, cov_a), (mean_b, cov_b) = self._real, self._moments(images)
        # The trace of a matrix's square root is the sum of the roots of its eigenvalues.
        shared = np.sqrt(np.linalg.eigvals(cov_a @ cov_b).real.clip(min=0)).sum()
        return float(((mean_a - mean_b) ** 2).sum() + cov_a.trace() + cov_b.trace() - 2 * shared)

    def _moments(self, images: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        features = images.reshape(len(images), -1) @ self._axes
        mean = features.mean(axis=0)
        return mean, (features - mean).T @ (features - mean) / max(len(features) - 1, 1)
