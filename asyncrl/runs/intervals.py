"""Estimates from a few seeds, with their 95% confidence intervals. One seed gives no interval."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

LEVEL = 0.95
RESAMPLES = 10_000


class Estimate(NamedTuple):
    value: float
    low: float | None
    high: float | None


def student_factor(degrees: int) -> float:
    """Return the t within ± which Student's distribution has `LEVEL` of its weight.

    With t = √degrees · tan(angle), the density is in proportion to cos(angle) to the power of degrees - 1.
    """
    edges = np.linspace(0, math.pi / 2, 20_001)
    weights = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(LEVEL * weights[-1], weights, edges[1:]))


def margin(values: np.ndarray) -> np.ndarray:
    """Return half the width of Student's interval for the mean along the first axis, which has two or more seeds."""
    return student_factor(len(values) - 1) * values.std(0, ddof=1) / math.sqrt(len(values))


def mean(scores: ArrayLike) -> Estimate:
    values = np.asarray(scores, float)
    centre = float(values.mean())
    if len(values) < 2:
        return Estimate(centre, None, None)
    half = float(margin(values))
    return Estimate(centre, centre - half, centre + half)


def interquartile_mean(*tasks: ArrayLike) -> Estimate:
    """Return the mean without the lowest and the highest quarter of all the scores, rounded down to whole seeds.

    Its interval is a percentile bootstrap that resamples each task's seeds apart (Agarwal et al. 2021).
    """

    def trimmed(values: np.ndarray) -> np.ndarray:
        count = values.shape[-1]
        return np.sort(values)[..., count // 4 : count - count // 4].mean(-1)

    columns, rng = [np.asarray(task, float) for task in tasks], np.random.default_rng(0)
    value = float(trimmed(np.concatenate(columns)))
    if min(map(len, columns)) < 2:  # A task's lone seed would pass for one with no noise.
        return Estimate(value, None, None)
    resampled = trimmed(np.hstack([rng.choice(column, (RESAMPLES, len(column))) for column in columns]))
    return Estimate(value, *np.quantile(resampled, [(1 - LEVEL) / 2, (1 + LEVEL) / 2]).tolist())
