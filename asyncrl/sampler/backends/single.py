"""One gymnasium env in one slot."""

from collections.abc import Iterator
from operator import getitem
from typing import Any

import gymnasium as gym
import numpy as np

from asyncrl.core.padding import padded
from asyncrl.sampler.backends.infos import Found, locate
from asyncrl.sampler.backends.slots import Backend, Info, Options, Traits, reset_result, step_result
from asyncrl.sampler.layout import Layout


class Single(Backend):
    """Its `reset` and `step` are gymnasium's. Each of `paths` leads from their observation to one leaf of the ring."""

    def __init__(self, env: gym.Env, options: Options) -> None:
        super().__init__(env, options)
        spaces = self.as_seen(env.observation_space)[0], env.action_space
        self.traits = Traits(*spaces, dict(env.metadata), env.render_mode, self.mask_for(*spaces))
        self.length = 0

    def prepare(self, layout: Layout) -> None:
        super().prepare(layout)
        self.pads = bool(layout.obs.ragged)  # Observations then become the list of their leaves.
        self.paths = [(index,) if self.pads else leaf.path for index, leaf in enumerate(layout.carried.leaves)]
        if self.mask:  # observations become (observation, mask)
            self.paths = [(0, *path) for path in self.paths]
            self.paths.insert(layout.mask_index, (1,))
        plain = not (self.mask or self.pads or self.log.is_used)
        self.reset = self.env.reset if plain else self._reset
        self.step = self.env.step if plain else self._step

    def _reset(self, **arguments: Any) -> tuple[Any, Info]:
        is_new_game = arguments.get("seed") is not None or not self.life_lost
        obs, info = reset_result(self.env.reset(**arguments))
        if is_new_game:  # A wrapper may have taken steps in the reset, and those do not count.
            self.length = 0
            self.log.take([0])
        return self._with_mask(obs, info, needed=True), info

    def _step(self, action: Any) -> tuple[Any, Any, bool, bool, Info]:
        obs, reward, terminated, truncated, info = step_result(self.env.step(action))
        self.log.add(info, self.find)
        self.length += 1
        if self.length == self.options.max_episode_steps and (self.life_lost or not (terminated or truncated)):
            truncated = True
            self.life_lost = False
            self.log.count("cut", 0)
        return self._with_mask(obs, info, needed=not (terminated or truncated)), reward, terminated, truncated, info

    def _with_mask(self, obs: Any, info: Info, needed: bool) -> Any:
        leaves = padded(self.layout.obs, obs, "its observation") if self.pads else obs
        if not self.mask:
            return leaves
        return leaves, self.mask.read(obs, info, lambda name: self.call(name)[0], np.array([needed]))[0]

    def find(self, info: Any, key: str) -> Iterator[Found]:
        if found := locate(info, key):
            yield 0, getitem(*found)

    def get_attr(self, name: str) -> Any:
        return self.env.get_wrapper_attr(name)

    def set_attr(self, name: str, value: object) -> None:
        self.env.set_wrapper_attr(name, value)
