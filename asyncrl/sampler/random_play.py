"""Playing a pool with random legal actions."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from asyncrl.core.rollout import Rollout
from asyncrl.core.spaces import Leaf
from asyncrl.sampler.collect import Collector, Leaves
from asyncrl.sampler.pool import Pool

WIDEST = 1e6  # A Box action with a wider range than this is drawn near 0.


def _random_box(leaf: Leaf, rng: np.random.Generator, rows: int) -> np.ndarray:
    low, high = (bound.astype(float) for bound in leaf.bounds())
    centre, wide = np.clip(0, low, high), high / 2 - low / 2 > WIDEST / 2
    low, high = np.where(wide, np.maximum(low, centre - 1), low), np.where(wide, np.minimum(high, centre + 1), high)
    if leaf.dtype.kind == "f":
        return rng.uniform(low, high, (rows, leaf.size))
    return rng.integers(low, high, (rows, leaf.size), endpoint=True)


def _masks(pool: Pool) -> dict[int, int]:
    """Map the first of the discrete choices that each mask covers to that mask's leaf in the ring."""
    if pool.mask:
        return {0: pool.layout.mask_index}
    sizes = [0 if leaf.kind == "Box" else sum(leaf.counts()) for leaf in pool.action_space.leaves]
    masked = [role for role in pool.traits.roles if role.mask]
    return {sum(sizes[: role.actions.start]): role.obs.start + role.layout().mask_index for role in masked}


def _random_actions(pool: Pool, masks: dict[int, int], rng: np.random.Generator) -> Leaves:
    draws = 1 + rng.random((pool.size, sum(pool.layout.choices)))
    for start, index in masks.items():
        draws[:, start : start + pool.obs[index].shape[1]] *= pool.obs[index]
    choices = iter(np.hsplit(draws, np.cumsum(pool.layout.choices)))
    actions = []
    for leaf in pool.action_space.leaves:
        if leaf.kind == "Box":
            values = _random_box(leaf, rng, pool.size)
        else:
            values = np.stack([x.argmax(1) for x in islice(choices, leaf.size)], 1) + leaf.low.flatten()
        actions.append(values.astype(leaf.dtype).reshape(-1, *leaf.shape))
    return actions


def random_rollouts(collector: Collector, seed: int) -> Iterator[Rollout]:
    """Yield rollouts from the envs' present state. They must all step together, as one env or one process's do."""
    pool, rng = collector.pool, np.random.default_rng(seed)
    (group,) = collector.groups
    masks = _masks(pool)
    while True:
        collector.begin()
        steps = []
        for t in range(collector.length):
            collector.observe(t, group)
            steps.append([x.copy() for x in group.obs])
            collector.submit(group, _random_actions(pool, masks, rng))
        yield collector.finish([np.stack(leaf) for leaf in zip(*steps, strict=True)], None, {})
