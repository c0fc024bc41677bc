"""From the actions of a user's own transitions to raw actions, which are what a network gives and takes."""

import numpy as np

from asyncrl.core.spaces import Leaf, Space
from asyncrl.nets.actions import BoxActions, closed_sides

SLACK = 1e-5  # Rounding may carry an action this far past a bound, in raw units.


def _columns(leaf: Leaf) -> np.ndarray:
    """Return [4, size]: the env's value for a raw 0, the size of a raw 1, and the least and the greatest raw value."""
    if leaf.kind == "Box":
        box = BoxActions(leaf)
        return np.stack([box.centre.numpy(), box.reach.numpy(), *np.where(closed_sides(leaf), 1, np.inf) * [[-1], [1]]])
    low, high = leaf.bounds()
    return np.stack([low, np.ones(leaf.size), np.zeros(leaf.size), high - low])


def raw_actions(space: Space, actions: np.ndarray, env_units: bool | None) -> np.ndarray:
    """Return [N, K] `actions` as raw ones. If `env_units` is None, they must be raw, and unmistakably so."""
    origin, unit, least, most = np.hstack([_columns(leaf) for leaf in space.leaves])
    converted = (actions - origin) / np.where(unit, unit, 1)
    is_box = np.repeat([leaf.kind == "Box" for leaf in space.leaves], [leaf.size for leaf in space.leaves])
    beyond_raw, beyond_env = ((x < least - SLACK) | (x > most + SLACK) for x in (actions, converted))
    if env_units:
        if beyond_env.any():
            raise ValueError(f"the action {actions[beyond_env][0]:g} is outside the env's action space")
        return converted.astype(actions.dtype)
    # A Gaussian's own samples may pass the bounds of a Box, so they are taken once they are declared to be raw.
    if (wrong := beyond_raw & (~is_box | (env_units is None))).any():
        raise ValueError(
            f"raw actions must be from -1 to 1 across a Box, or indices from 0, and one is {actions[wrong][0]:g}. "
            "For actions as the env takes them, pass env_units=True."
        )
    differs = (origin != 0) | (unit != 1)
    would_show = is_box & np.isfinite(most - least) & (abs(origin) + unit > 1)  # The env's values reach past ±1.
    if env_units is None and len(actions) and differs.any() and not (would_show.any() or beyond_env.any()):
        raise ValueError("these actions could be raw or in the env's units: pass env_units=False or env_units=True")
    return actions
