"""Catch: a tiny game with image observations, which checks in seconds that a CNN learns."""

from typing import Any

import gymnasium as gym
import numpy as np

CELLS, PIXELS = 10, 2  # along each side of the board, and of a cell


class Catch(gym.Env[np.ndarray, int]):
    """A ball falls down a random column. Move left, stay or move right; a catch pays 1 and a miss -1."""

    def __init__(self, render_mode: str | None = None) -> None:
        self.observation_space = gym.spaces.Box(0, 255, (1, CELLS * PIXELS, CELLS * PIXELS), np.uint8)
        self.action_space: gym.Space = gym.spaces.Discrete(3)
        self.render_mode = render_mode

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.height, self.column, self.paddle = 0, int(self.np_random.integers(CELLS)), CELLS // 2
        return self._screen(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.paddle = min(max(self.paddle + int(action) - 1, 0), CELLS - 1)
        self.height += 1
        landed = self.height == CELLS - 1
        reward = (1.0 if self.paddle == self.column else -1.0) if landed else 0.0
        return self._screen(), reward, landed, False, {}

    def _screen(self) -> np.ndarray:
        screen = np.zeros((CELLS, PIXELS, CELLS, PIXELS), np.uint8)
        screen[self.height, :, self.column] = screen[-1, :, self.paddle] = 255
        return screen.reshape(1, CELLS * PIXELS, CELLS * PIXELS)

    def render(self) -> Any:
        return self._screen()[0, :, :, None].repeat(8, 0).repeat(8, 1).repeat(3, 2)


gym.register("asyncrl/Catch-v0", entry_point=f"{__name__}:Catch")
