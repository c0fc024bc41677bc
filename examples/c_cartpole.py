"""A batched env in C that writes straight into the sampler's shared memory. It needs a C compiler, as `cc`.

Run this file, or `asyncrl run examples/c_cartpole.py:CartPoles --set batched=true`.
"""

import ctypes
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import asyncrl

with tempfile.TemporaryDirectory() as folder:
    source = Path(__file__).with_name("cartpole.c")
    subprocess.run(["cc", "-O3", "-shared", "-fPIC", source, "-o", f"{folder}/cartpole.so", "-lm"], check=True)
    library = ctypes.CDLL(f"{folder}/cartpole.so")
library.reset.argtypes = library.step.argtypes = ctypes.c_void_p, ctypes.c_void_p

ARRAYS = "states", "final_obs", "ages", "obs", "rewards", "terminated", "truncated"


class Carts(ctypes.Structure):
    """This mirrors the struct of the same name in cartpole.c."""

    _fields_ = (
        ("count", ctypes.c_int64),
        ("time_limit", ctypes.c_int64),
        ("random", ctypes.c_uint64),
        *((name, ctypes.c_void_p) for name in ARRAYS),
    )


class CartPoles(gym.vector.VectorEnv):
    def __init__(self, num_envs: int, time_limit: int = 500) -> None:
        self.num_envs = num_envs
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
        self.single_observation_space = gym.spaces.Box(-np.inf, np.inf, (4,), np.float32)
        self.single_action_space = gym.spaces.Discrete(2)
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, num_envs)
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, num_envs)
        self.carts = Carts(num_envs, time_limit)
        self.states, self.final_obs, obs = np.zeros((3, num_envs, 4), np.float32)
        self.ages = np.zeros(num_envs, np.int32)
        self.write_into(obs, np.zeros(num_envs), np.zeros(num_envs, bool), np.zeros(num_envs, bool))

    def write_into(self, obs: np.ndarray, rewards: np.ndarray, terminated: np.ndarray, truncated: np.ndarray) -> None:
        """asyncrl calls this with the env's rows of the shared memory. Without asyncrl, the env has its own arrays."""
        self.obs, self.rewards, self.terminated, self.truncated = obs, rewards, terminated, truncated
        for name in ARRAYS:
            setattr(self.carts, name, getattr(self, name).ctypes.data)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        self.carts.random = int(self.np_random.integers(2**63))
        chosen = np.full(self.num_envs, (options or {}).get("reset_mask", True), bool)
        library.reset(ctypes.byref(self.carts), chosen.ctypes.data)
        return self.obs, {}

    def step(self, actions: Any) -> Any:
        actions = np.ascontiguousarray(actions, np.int64).reshape(self.num_envs)  # asyncrl's need no copy.
        library.step(ctypes.byref(self.carts), actions.ctypes.data)
        return self.obs, self.rewards, self.terminated, self.truncated, {"final_obs": self.final_obs}


if __name__ == "__main__":
    result = asyncrl.run(CartPoles, settings={"batched": True}, target_return=475, steps=10_000_000, seed=1)
    print(f"{result.steps:,} steps in {result.seconds:.1f} s, with a mean return of {result.mean_return:.1f}")
