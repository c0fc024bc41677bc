"""Agents whose spaces differ, in one ring: each pair of spaces has its own leaves, and a slot fills only its own."""

from collections.abc import Sequence
from typing import NamedTuple

import gymnasium as gym

from asyncrl.sampler.layout import Layout


class Role(NamedTuple):
    """The agents that have equal spaces share one role."""

    observation_space: gym.Space
    action_space: gym.Space
    mask: str
    obs: slice = slice(None)  # These of the ring's leaves are its observation, and then its action mask.
    actions: slice = slice(None)  # These of the pool's action leaves are its own.

    def layout(self, strict: bool = True) -> Layout:
        return Layout(self.observation_space, self.action_space, bool(self.mask), strict)


def side_by_side(roles: Sequence[Role], state_space: gym.Space | None) -> tuple[Role, list[Role]]:
    """Return the spaces that hold all the `roles` and then any state, and the roles with their places in those."""
    parts: list[gym.Space] = []
    placed = []
    obs = actions = slice(0, 0)
    for role in roles:
        layout = role.layout()
        parts += [role.observation_space, *([gym.spaces.MultiBinary(sum(layout.choices))] if role.mask else [])]
        obs = slice(obs.stop, obs.stop + len(layout.ring))
        actions = slice(actions.stop, actions.stop + len(layout.actions.leaves))
        placed.append(role._replace(obs=obs, actions=actions))
    parts += [] if state_space is None else [state_space]
    return Role(gym.spaces.Tuple(parts), gym.spaces.Tuple(role.action_space for role in roles), ""), placed
