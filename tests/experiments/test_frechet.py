import numpy as np
import pytest

from experiments.frechet import PixelFrechet

REAL = np.random.default_rng(0).normal(size=(200, 4, 4, 1))


def test_the_distance_has_its_closed_form():
    distance = PixelFrechet(REAL)
    assert distance(REAL) == pytest.approx(0, abs=1e-9)
    assert distance(REAL + 0.5) == pytest.approx(16 * 0.5**2)
    mean, variance = REAL.mean(axis=0), REAL.var(axis=0, ddof=1).sum()
    assert distance(mean + 3 * (REAL - mean)) == pytest.approx((3 - 1) ** 2 * variance)


def test_a_diverged_generator_scores_nan():
    assert np.isnan(PixelFrechet(REAL)(REAL * np.nan))
