"""The record in which envs and learners meet."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np


@dataclass
class Rollout:
    """A rollout holds T steps of each of B envs. Its arrays belong to the caller.

    Attributes:
        obs: The [T, B, ...] observations that the actions were chosen on, nested as their space is.
        actions: The [T, B, ...] actions, nested likewise.
        rewards: The [T, B] rewards, as float32.
        discounts: The [T, B] discounts: gamma, or 0 where an episode terminated.
        terminated: The [T, B] flags of the steps at which an episode terminated.
        truncated: The flags of the steps at which one was cut short without terminating.
        first: The flags of the observations that begin an episode.
        last_obs: The [B, ...] observations that follow the last step.
        final_obs: The true last observation of each truncated episode, in the order of `rewards[truncated]`.
        extras: The [T, B, ...] arrays that `act` recorded.
        episodes: A dict for each episode that ended, with its "return", its "length" and its "env". Where envs go at
            their own pace, its "step" is about the one of `times` at which it ended.
        present: The [T, B] flags of the steps that complete a transition. Leave the others out of a loss.
        infos: A [T, B, ...] array for each of the `info_keys`, and under "_key" the mask of where it was found.
        next_obs: Each step's successor, an episode's last observation included, if they were asked for.
        slots: The [B] numbers of the envs, or of a game's agents, that filled the columns. Where envs go at
            their own pace, one may fill several columns, which then come in their order, and another none.
        times: The [T, B] counts of each slot's steps where envs go at their own pace, and otherwise None.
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
