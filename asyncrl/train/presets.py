"""Settings that learn with no flags, by the kind of env. The values may change between releases.

In each preset, "all" applies first, then "q" for the value-based algorithms, then the algorithm's own.
"""

import math
import secrets
from collections.abc import Mapping
from typing import Any

from asyncrl.algos.inputs import Space, image_shape, leaves
from asyncrl.train.settings import HOGWILD, VALUE_BASED, Settings

Values = dict[str, Any]

FAR_SIGHTED: Values = {"num_envs": 32, "gamma": 0.998, "normalize_advantages": True}
EXPLORING: Values = {"rollout": 5, "max_norm": 10.0, "epsilon": (0.01, 0.02)}
REPLAYING: Values = {"optimizer": "adam", "replay_ratio": 4.0, "epsilon": (0.01,)}
VECTOR: dict[str, Values] = {
    "all": {"normalize_obs": True, "normalize_returns": True},
    # With one update a rollout the critic stays noisy, so long returns lean on it least. ReLU would be quicker than
    # tanh on LunarLander, but fails on Acrobot.
    "a3c": {**FAR_SIGHTED, "steps": 4_000_000, "rollout": 64, "lr": 4e-3, "lr_halving_steps": 500_000},
    "impala": {"num_envs": 32, "lr": 3e-3},
    "ppo": {**FAR_SIGHTED, "rollout": 32, "optimizer": "adam", "lam": 0.95},
    "q": {**EXPLORING, "activation": "relu", "lr": 3e-4, "target_steps": 400},
    "dqn": {**REPLAYING, "rollout": 16, "lr": 1e-3, "epsilon_steps": 20_000, "n_step": 8, "replay_size": 30_000},
}
SHORT_HORIZON: Values = {"num_envs": 32, "rollout": 8, "activation": "relu", "lr": 1e-3, "gamma": 0.95, "lam": 0.9}
CONTINUOUS: dict[str, Values] = {
    **VECTOR,
    "a3c": SHORT_HORIZON,
    "impala": SHORT_HORIZON,
    "ppo": {**VECTOR["ppo"], "lr": 2e-3, "gamma": 0.95, "lam": 0.9},
}
IMAGE: dict[str, Values] = {
    "all": {"hidden": (), "normalize_obs": True, "num_envs": 8, "lam": 0.95, "entropy_weight": 0.01},
    "impala": {"num_envs": 16},
    "ppo": {"num_envs": 16, "rollout": 32, "epochs": 2, "optimizer": "adam", "normalize_advantages": True},
    "q": {**EXPLORING, "epsilon_steps": 30_000, "target_steps": 1_000},
    "dqn": {**REPLAYING, "batch_size": 64, "epsilon_steps": 10_000},
}
GAMES: Values = {"steps": 10_000_000, "frame_size": 40, "clip_rewards": True, "life_loss": True, "fire_on_reset": True}
ATARI: dict[str, Values] = {
    **IMAGE,
    "all": {**IMAGE["all"], **GAMES, "optimizer": "adam", "gamma": 0.97, "lam": 0.85, "entropy_weight": 0.003},
    "a3c": {"optimizer": "rmsprop", "lr": 1e-3, "lr_halving_steps": 400_000},
    "q": {**IMAGE["q"], "lr": 3e-4, "epsilon_steps": 250_000, "target_steps": 8_000},
    "dqn": {**IMAGE["dqn"], "lr": 3e-4, "epsilon_steps": 100_000, "replay_size": 1_000_000, "replay_start": 10_000},
}
PAPER: dict[str, Values] = {  # Mnih et al. 2016, whose frames are counted here as steps of four
    "all": {
        "steps": 80_000_000,
        "num_envs": 1,
        "rollout": 5,
        "frame_size": 84,
        "convs": ((16, 8, 4), (32, 4, 2)),
        "image_features": 256,
        "clip_rewards": True,
        "sum_losses": True,
        "lr": 7e-4,
        "lr_decay": True,
        "eps": 0.1,
        "bias_correction": False,
        "max_norm": 40.0,
        "entropy_weight": 0.01,
    },
    "q": {"epsilon": (0.1, 0.01, 0.5) * 3 + (0.1,), "epsilon_steps": 1_000_000, "target_steps": 10_000},
}
PRESETS = {"vector": VECTOR, "continuous": CONTINUOUS, "image": IMAGE, "atari": ATARI, "paper": PAPER}


def resolve(given: Mapping[str, Any], spaces: tuple[Space, Space] | None, cores: int, own_model: bool) -> Settings:
    """The user's values on top of the preset. `spaces` is None for an Atari game, where they follow the settings."""
    images = [image_shape(leaf) is not None for _, leaf in leaves(spaces[0])] if spaces else [True]
    algo, name = given.get("algo", "ppo"), given.get("preset", "auto")
    if name == "auto" and spaces:
        name = "image" if any(images) else "continuous" if spaces[1]["kind"] == "Box" else "vector"
    preset = PRESETS[name := "atari" if name == "auto" else name]
    values = {**preset["all"], **(preset["q"] if algo in VALUE_BASED else {}), **preset.get(algo, {})}
    values["hidden"] = () if own_model or all(images) else (64, 64)
    # A trainer is busy enough to need a core of its own, unless the envs are slow.
    values["workers"] = cores if algo in HOGWILD or not spaces else max(cores - 1, 1)
    workers = given.get("workers", values["workers"])
    if algo not in HOGWILD:
        values["num_envs"] = max(values.get("num_envs", 16), 4 * workers)
    elif name != "paper" and workers > 2:  # each gradient is `workers` updates stale by the time it is applied
        values["lr"] = values.get("lr", 1e-3) * math.sqrt(2 / workers)
    if given.get("optimizer", values.get("optimizer")) == "adam":
        values["eps"] = 1e-6  # outside the root, unlike RMSProp's
    return Settings(**{**values, "seed": secrets.randbelow(2**31), **given, "preset": name})
