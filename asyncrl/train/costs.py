"""A model of the time that a rollout and its updates take on CPUs, by which a run chooses its number of learners."""

import math
from typing import NamedTuple

from asyncrl.core.checks import ceil_div


class Costs(NamedTuple):
    """The seconds that each piece of work takes on one core. `make bench ONLY=costs` measures them."""

    rollout: float = 1.5e-3  # The calls that prepare a rollout.
    step: float = 35e-6  # The calls that act for a batch of envs.
    update: float = 160e-6  # The calls that make an update.
    product: float = 28e-12  # One multiplication in a network.
    meeting: float = 10e-6  # Two learners add up a number,
    weight: float = 0.75e-9  # and each further one.


class Sizes(NamedTuple):
    """The work in one rollout."""

    envs: int = 1
    steps: int = 1  # of each env
    env_seconds: float = 0.0  # One step of one env computes for this long.
    acting: float = 0.0  # The multiplications in choosing one env's action.
    updates: float = 1.0
    learning: float = 0.0  # The multiplications in one update, its optimizer's included.
    weights: int = 0  # One update changes this many.


USUAL = Costs()
LEAST_GAIN = 1.1  # More learners must promise to be this many times as fast, or their cores stay idle.
STAGGER = 0.08  # Each doubling of the learners adds this share of their time, in waiting for the slowest.


def with_trainer(sizes: Sizes, workers: int, overlaps: bool, costs: Costs = USUAL) -> float:
    """Return a rollout's seconds with one trainer. Its env workers each have a core, and step in two groups."""
    envs = sizes.steps * ceil_div(sizes.envs, max(workers, 1)) * sizes.env_seconds
    acting = sizes.steps * ((2 if workers else 1) * costs.step + sizes.envs * sizes.acting * costs.product)
    learning = sizes.updates * (costs.update + sizes.learning * costs.product)
    if not workers:
        return costs.rollout + envs + acting + learning
    return costs.rollout + (max(envs, acting + learning) if overlaps else max(envs, acting) + learning)


def with_learners(sizes: Sizes, learners: int, costs: Costs = USUAL) -> float:
    """Learners divide the envs and the arithmetic. Each of them pays in full for the calls and the meetings."""
    envs, doublings = ceil_div(sizes.envs, learners), math.log2(learners)
    meeting = doublings * costs.meeting + sizes.weights * costs.weight
    stepping = sizes.steps * (costs.step + envs * (sizes.env_seconds + sizes.acting * costs.product))
    learning = sizes.updates * (costs.update + 2 * meeting + sizes.learning * envs / sizes.envs * costs.product)
    return (costs.rollout + stepping + learning) * (1 + STAGGER * doublings)


def fastest(sizes: Sizes, cores: int, most: int, workers: int, overlaps: bool) -> tuple[int, float]:
    """Return the fewest learners that are about as fast as any number up to `most`, and their seconds."""
    seconds = {1: with_trainer(sizes, min(workers, cores - 1), overlaps)}
    seconds |= {count: with_learners(sizes, count) for count in range(2, min(cores, most) + 1)}
    return next((count, each) for count, each in seconds.items() if each <= LEAST_GAIN * min(seconds.values()))
