"""Stable-Baselines3 and Sample Factory."""

import os
import re
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from asyncrl.core.host import cpu_count
from bench import slow_envs


def _learn(model: Any, target: float | None, limit: float, steps: int = 10**7) -> dict[str, Any]:
    """A rate is taken over whole rounds of collecting and training."""
    from stable_baselines3.common.callbacks import BaseCallback

    class Watch(BaseCallback):
        arrived = False

        def _on_rollout_start(self) -> None:
            rounds.append((time.perf_counter(), model.num_timesteps))

        def _on_step(self) -> bool:
            if target is None:
                return rounds[-1][0] - rounds[0][0] < limit
            scores = model.ep_info_buffer
            if self.locals["dones"].any():
                self.arrived = len(scores) == 100 and sum(score["r"] for score in scores) / 100 >= target
            return not self.arrived and time.perf_counter() - rounds[0][0] < limit

    rounds: list[tuple[float, int]] = []
    model.learn(steps, watch := Watch())
    if target is None:
        return {"value": rounds[-1][1] / (rounds[-1][0] - rounds[0][0]), "steps": rounds[-1][1]}
    return {"value": time.perf_counter() - rounds[0][0], "steps": model.num_timesteps, "arrived": watch.arrived}


def sb3_ppo(target: float, limit: float, seed: int = 1) -> dict[str, Any]:
    """CartPole with the settings of RL Baselines3 Zoo, whose rate and clip fall to 0 over 100,000 steps."""
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(1)  # its fastest for a network this small
    tuned = {"n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20}
    falling = {"learning_rate": lambda left: 1e-3 * max(left, 0), "clip_range": lambda left: 0.2 * max(left, 0)}
    model = PPO("MlpPolicy", make_vec_env("CartPole-v1", 8, seed), seed=seed, device="cpu", **tuned, **falling)
    return _learn(model, target, limit, 100_000)


def sb3_recurrent_ppo(name: str, limit: float) -> dict[str, Any]:
    """With the envs, rollouts, epochs, minibatches and layers of asyncrl's preset, and one LSTM of 64."""
    import torch
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(1)
    network = {"lstm_hidden_size": 64, "shared_lstm": True, "enable_critic_lstm": False, "net_arch": [64, 64]}
    batches = {"n_steps": 32, "batch_size": 256, "n_epochs": 4}
    model = RecurrentPPO("MlpLstmPolicy", make_vec_env(name, 32, 1), policy_kwargs=network, device="cpu", **batches)
    return _learn(model, None, limit)


def sb3_hopper(target: float, limit: float, seed: int = 1) -> dict[str, Any]:
    """With the settings that RL Baselines3 Zoo has tuned for it."""
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    torch.set_num_threads(1)
    network = {"log_std_init": -2, "ortho_init": False, "activation_fn": torch.nn.ReLU, "net_arch": [256, 256]}
    batches = {"n_steps": 512, "batch_size": 32, "n_epochs": 5, "learning_rate": 9.80828e-5, "max_grad_norm": 0.7}
    losses = {"gamma": 0.999, "gae_lambda": 0.99, "ent_coef": 0.00229519, "vf_coef": 0.835671}
    envs = VecNormalize(make_vec_env("Hopper-v5", 1, seed), gamma=0.999)
    model = PPO("MlpPolicy", envs, policy_kwargs=network, seed=seed, device="cpu", **batches, **losses)
    return _learn(model, target, limit)


def sb3_sac(name: str, limit: float, threads: int) -> dict[str, Any]:
    """Two layers of 256, batches of 256 and one update a step, as asyncrl is given; and as many envs."""
    import torch
    from stable_baselines3 import SAC
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(threads)
    model = SAC("MlpPolicy", make_vec_env(name, 4), learning_starts=0, train_freq=8, gradient_steps=32, device="cpu")
    return _learn(model, None, limit)


def sb3_dqn(name: str, limit: float) -> dict[str, Any]:
    """asyncrl's preset for the env: the same layers, envs, batch, n-step and replay ratio. It has no duelling head."""
    import torch
    from stable_baselines3 import DQN
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
    from torch import nn

    class SmallConvs(BaseFeaturesExtractor):
        def __init__(self, space: Any) -> None:
            super().__init__(space, 128)
            convs = nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(1, 16, 6, 3), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU()
            self.layers = nn.Sequential(*convs, nn.Flatten(), nn.Linear(128, 128), nn.ReLU())

        def forward(self, obs: Any) -> Any:
            return self.layers(obs)

    torch.set_num_threads(1)
    if "Catch" in name:
        import asyncrl.sampler.catch  # noqa: F401

        envs, batch, n_step, network = 8, 64, 3, {"features_extractor_class": SmallConvs, "net_arch": []}
    else:
        envs, batch, n_step, network = 16, 128, 8, {"net_arch": [64, 64]}
    options = {"batch_size": batch, "train_freq": 16, "gradient_steps": 16 * envs * 4 // batch, "n_steps": n_step}
    sizes = {"buffer_size": 100_000, "learning_starts": 1000}
    model = DQN("MlpPolicy", make_vec_env(name, envs), policy_kwargs=network, device="cpu", **sizes, **options)
    return _learn(model, None, limit)


def sb3_pong(rollout: int, epochs: int, limit: float) -> dict[str, Any]:
    import ale_py  # noqa: F401
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack

    forked = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
    envs = VecFrameStack(make_atari_env("PongNoFrameskip-v4", 8, **forked), 4)
    return _learn(PPO("CnnPolicy", envs, n_steps=rollout, batch_size=256, n_epochs=epochs, device="cpu"), None, limit)


def sb3_slow(task: str, delays: str, target: float | None, limit: float, seed: int = 1) -> dict[str, Any]:
    """A process for each of 16 envs. CartPole and Pendulum have RL Baselines3 Zoo's settings, at a steady rate."""
    import torch
    from stable_baselines3 import PPO, SAC
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import SubprocVecEnv

    torch.set_num_threads(1)
    forked = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
    envs = make_vec_env(partial(slow_envs.make, task, delays), 16, seed, **forked)
    common: dict[str, Any] = {"learning_rate": 1e-3, "seed": seed, "device": "cpu"}
    if task == "Pendulum-v1":
        model = SAC("MlpPolicy", envs, gradient_steps=-1, **common)
    elif task == "echoes":
        from sb3_contrib import RecurrentPPO

        network = {"lstm_hidden_size": 32}
        model = RecurrentPPO("MlpLstmPolicy", envs, n_steps=32, n_epochs=4, gamma=0.9, policy_kwargs=network, **common)
    else:
        tuned = {"batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 4 if task == "signs" else 20}
        model = PPO("MlpPolicy", envs, n_steps=32, **tuned, **common)
    return _learn(model, target, limit)


def _sample_factory(arguments: list[str], options: dict[str, Any], variables: dict[str, str]) -> dict[str, Any]:
    python = Path(sys.prefix, "sample-factory", "bin", "python")
    if not python.with_name("installed").exists():
        raise ModuleNotFoundError("Sample Factory's own environment; `make bench` installs it")
    with tempfile.TemporaryDirectory() as folder:
        flags = (f"--{key}={value}" for key, value in {"device": "cpu", "train_dir": folder, **options}.items())
        command = [python, "-m", *arguments, *flags]
        log = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, cwd=folder).stderr
    # Every 5 s it logs the samples that it has acted on. Start-up is left out.
    found = re.findall(r"\[([\d\- :,]+)\]\[\d+\] Fps is.*Total num frames: [1-9].*Samples: (\d+)", log)
    if len(found) < 3:
        raise RuntimeError(f"Sample Factory did not train:\n{log[-2000:]}")
    (start, first), (end, last) = ((datetime.fromisoformat(at), int(steps)) for at, steps in (found[0], found[-1]))
    return {"value": (last - first) / (end - start).total_seconds(), "steps": last}


def sample_factory_pong(rollout: int, epochs: int, steps: int, asynchronous: bool) -> dict[str, Any]:
    import ale_py

    workers = min(cpu_count(), 4)
    options: dict[str, Any] = {"env": "atari_pong", "train_for_env_steps": 4 * steps}  # It counts frames.
    options |= {"async_rl": asynchronous, "num_workers": workers, "num_envs_per_worker": 8 // workers}
    options |= {"worker_num_splits": 1 + asynchronous, "rollout": rollout, "num_epochs": epochs}
    options |= {"batch_size": 256, "num_batches_per_epoch": 8 * rollout // 256}
    roms = {"ALE_PY_ROM_DIR": str(Path(ale_py.__file__).with_name("roms"))}
    return _sample_factory(["sf_examples.atari.train_atari"], options, roms)


def sample_factory_slow(delays: str, steps: int) -> dict[str, Any]:
    """Asynchronous, with a worker for each env, a small network, and the rollout and the updates of our `ppo`."""
    options: dict[str, Any] = {"env": "slow", "train_for_env_steps": steps, "async_rl": True, "use_rnn": False}
    options |= {"num_workers": 16, "num_envs_per_worker": 1, "worker_num_splits": 1, "rollout": 32, "num_epochs": 4}
    options |= {"batch_size": 128, "num_batches_per_epoch": 4, "encoder_mlp_layers": 64}
    options |= {"decorrelate_experience_max_seconds": 0, "decorrelate_envs_on_one_worker": False}
    options |= {"set_workers_cpu_affinity": False, "force_envs_single_thread": True}
    root = {"PYTHONPATH": str(Path(__file__).parents[2])}
    return _sample_factory(["bench.peers.sample_factory_slow", delays], options, root)
