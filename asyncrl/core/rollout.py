"""The record in which envs and learners meet."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np


@dataclass
class Rollout:
    """A rollout holds T steps of each of B envs. Its arrays belong to the caller.

    Attributes:
        obs: The actions were chosen on these [T, B, ...] observations, which are nested as their space is.
        actions: These [T, B, ...] actions are nested likewise.
        rewards: The [T, B] rewards are float32.
        discounts: These [T, B] are gamma, or 0 where an episode terminated.
        terminated: These [T, B] flags mark the steps at which an episode terminated.
        truncated: These mark the steps at which one was cut short without terminating.
        first: These mark the observations that begin an episode.
        last_obs: These [B, ...] observations follow the last step.
        final_obs: Each truncated episode's true last observation is here, in the order of `rewards[truncated]`.
        extras: These [T, B, ...] arrays are what `act` recorded.
        episodes: Each episode that ended has a dict with its "return", its "length" and its "env". Where envs go
            at their own pace, its "step" is about the one of `times` at which it ended.
        present: These [T, B] flags mark the steps that complete a transition. Leave the others out of a loss.
        infos: Each of the `info_keys` has a [T, B, ...] array, and under "_key" the mask of where it was found.
        next_obs: If they were asked for, each step's successor is here, an episode's last observation included.
        slots: The [B] numbers of the envs, or of a game's agents, that filled the columns. Where envs go at
            their own pace, one may fill several columns, which then come in their order, and another none.
        times: Where envs go at their own pace, these [T, B] count each slot's steps. Otherwise it is None.
    """

    obs: Any
    actions: Any
    rewards: np.ndarray
    discounts: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    first: np.ndarray
    last_obs: Any
    final_obs: Any
    extras: dict[str, Any] = field(default_factory=dict)
    episodes: list[dict[str, float]] = field(default_factory=list)
    present: np.ndarray = field(default_factory=lambda: np.array(True))
    infos: dict[str, np.ndarray] = field(default_factory=dict)
    next_obs: Any = None
    slots: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    times: np.ndarray | None = None


def rounds(rollout: Rollout) -> list[slice]:
    """Split the columns into spans that have no slot twice. A slot's later column is in a later span."""
    if rollout.times is None:
        return [slice(0, len(rollout.slots))]
    starts = np.flatnonzero(np.diff(rollout.slots) <= 0) + 1
    return [slice(*pair) for pair in pairwise([0, *starts.tolist(), len(rollout.slots)])]
