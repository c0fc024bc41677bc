"""Stable-Baselines3 on `make_vec`. It has a vector interface of its own, so it needs this adapter."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.vec_env import VecEnv, VecMonitor

import asyncrl


class Member(gym.Wrapper):
    """Lets one env be addressed alone, and keeps its infos whole: in a list, one is not merged with the others'."""

    def __init__(self, number: int, make: Callable[..., gym.Env] | str, **kwargs: Any) -> None:
        super().__init__(gym.make(make, **kwargs) if isinstance(make, str) else make(**kwargs))
        self.number = number

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        own = options["each"][self.number] if options else None
        obs, info = self.env.reset(seed=seed, **({"options": own} if own else {}))
        return obs, {"own": [info]}

    def step(self, action: Any) -> Any:
        *results, info = self.env.step(action)
        return *results, {"own": [info]}

    def apply(self, function: Callable[[gym.Env], Any], indices: list[int]) -> Any:
        return function(self.env) if self.number in indices else None


class AsyncrlVecEnv(VecEnv):
    """Use it in place of SubprocVecEnv. `env` is a list of factories, or a gymnasium id or a factory with `num_envs`.

    The `options` go to `make_vec`.
    """

    def __init__(self, env: Any, num_envs: int = 1, **options: Any) -> None:
        makers = env if isinstance(env, list | tuple) else [env] * num_envs
        members = [partial(Member, number, make) for number, make in enumerate(makers)]
        self.envs = asyncrl.make_vec(members, autoreset_mode="SameStep", **options)
        super().__init__(self.envs.num_envs, self.envs.single_observation_space, self.envs.single_action_space)

    def reset(self) -> Any:
        obs, info = self.envs.reset(seed=self._seeds, options={"each": self._options})
        self.reset_infos = [own for (own,) in info["own"]]
        self._reset_seeds()
        self._reset_options()
        return obs

    def step_async(self, actions: np.ndarray) -> None:
        self.envs.step_async(actions)

    def step_wait(self) -> Any:
        obs, rewards, terminated, truncated, info = self.envs.step_wait()
        dones = terminated | truncated
        infos = [own for (own,) in info["own"]]
        for env in np.flatnonzero(dones):
            self.reset_infos[env] = infos[env]
            infos[env] = info["final_info"]["own"][env][0] | {"terminal_observation": info["final_obs"][env]}
        for own, timed_out in zip(infos, truncated & ~terminated, strict=True):
            own["TimeLimit.truncated"] = bool(timed_out)
        return obs, rewards.astype(np.float32), dones, infos

    def close(self) -> None:
        self.envs.close()

    def apply(self, function: Callable[[Any], Any], indices: Any) -> list[Any]:
        """Call a function on each of some envs, in their workers."""
        chosen = [range(self.num_envs)[index] for index in self._get_indices(indices)]
        results = self.envs.call("apply", function, chosen)
        return [results[index] for index in chosen]

    def has_attr(self, attr_name: str) -> bool:
        return all(self.apply(lambda env: env.has_wrapper_attr(attr_name), None))

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return self.apply(lambda env: env.get_wrapper_attr(attr_name), indices)

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        self.apply(lambda env: setattr(env, attr_name, value), indices)

    def env_method(self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any) -> list[Any]:
        return self.apply(lambda env: env.get_wrapper_attr(method_name)(*args, **kwargs), indices)

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: Any = None) -> list[bool]:
        return self.apply(lambda env: is_wrapped(env, wrapper_class), indices)

    def get_images(self) -> Sequence[np.ndarray | None]:
        return self.env_method("render") if self.render_mode == "rgb_array" else [None] * self.num_envs


if __name__ == "__main__":
    torch.set_num_threads(1)
    envs = VecMonitor(AsyncrlVecEnv("CartPole-v1", num_envs=16, workers=2))
    model = PPO("MlpPolicy", envs, n_steps=32, batch_size=256, learning_rate=2e-3, gamma=0.98, seed=1, device="cpu")
    model.learn(25_000)
    envs.close()
    print("mean return", np.mean([episode["r"] for episode in model.ep_info_buffer]))
