"""Stable-Baselines3 on `make_vec`. It has a vector interface of its own, so it needs this adapter."""

from typing import Any

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecEnv, VecMonitor

import asyncrl


class AsyncrlVecEnv(VecEnv):
    """Takes the arguments of `make_vec`. Use it in place of SubprocVecEnv."""

    def __init__(self, env: Any, **options: Any) -> None:
        self.envs = asyncrl.make_vec(env, autoreset_mode="SameStep", **options)
        super().__init__(self.envs.num_envs, self.envs.single_observation_space, self.envs.single_action_space)

    def reset(self) -> Any:
        obs, _ = self.envs.reset(seed=self._seeds)
        self._reset_seeds()
        return obs

    def step_async(self, actions: np.ndarray) -> None:
        self.envs.send(actions)

    def step_wait(self) -> Any:
        obs, rewards, terminated, truncated, info, _ = self.envs.recv()
        dones = terminated | truncated
        infos = [unbatch(info["final_info"] if done else info, env) for env, done in enumerate(dones)]
        for env in np.flatnonzero(dones):
            infos[env] |= {"terminal_observation": info["final_obs"][env], "TimeLimit.truncated": not terminated[env]}
        return obs, rewards.astype(np.float32), dones, infos

    def close(self) -> None:
        self.envs.close()

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        values = self.envs.get_attr(attr_name)
        return [values[env] for env in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        if indices is not None:
            raise ValueError("this adapter addresses all envs at once")
        self.envs.set_attr(attr_name, [value] * self.num_envs)

    def env_method(self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any) -> list[Any]:
        if indices is not None:
            raise ValueError("this adapter addresses all envs at once")
        return list(self.envs.call(method_name, *args, **kwargs))

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]


def unbatch(info: dict[str, Any], env: int) -> dict[str, Any]:
    present = {key: value for key, value in info.items() if f"_{key}" in info and info[f"_{key}"][env]}
    return {key: unbatch(value, env) if isinstance(value, dict) else value[env] for key, value in present.items()}


if __name__ == "__main__":
    torch.set_num_threads(1)
    envs = VecMonitor(AsyncrlVecEnv("CartPole-v1", num_envs=16, workers=2))
    model = PPO("MlpPolicy", envs, n_steps=32, batch_size=256, learning_rate=2e-3, gamma=0.98, seed=1, device="cpu")
    model.learn(25_000)
    envs.close()
    print("mean return", np.mean([episode["r"] for episode in model.ep_info_buffer]))
