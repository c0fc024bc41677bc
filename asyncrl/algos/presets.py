"""What each kind of env calls for, whatever the algorithm. An algorithm's own `presets` go on top."""

import inspect
from typing import Any

from asyncrl.algos.algorithm import Algorithm, Presets
from asyncrl.core.fields import fields_in

VECTOR = {"normalize_obs": True, "normalize_returns": True}
IMAGE = {"normalize_obs": True, "num_envs": 8}
GAME = {"steps": 10_000_000, "clip_rewards": True, "life_loss": True, "fire_on_reset": True}
NATURE = {"frame_size": 84, "convs": ((32, 8, 4), (64, 4, 2), (64, 3, 1)), "image_features": 512}
PRESETS: Presets = {
    "vector": VECTOR,
    "continuous": VECTOR,
    "grid": {**IMAGE, "convs": ((16, 3, 1),), "normalize_returns": True},
    "image": IMAGE,
    "atari": {**IMAGE, **GAME, "frame_size": 40, "optimizer": "adam", "gamma": 0.97},
    "atari-large": {**GAME, **NATURE, "num_envs": 128, "optimizer": "adam"},
    "paper": {  # Mnih et al. 2016, whose frames are counted here as steps of four
        "steps": 80_000_000,
        "num_envs": 1,
        "rollout": 5,
        "convs": ((16, 8, 4), (32, 4, 2)),
        "image_features": 256,
        "clip_rewards": True,
        "lr": 7e-4,
        "lr_decay": True,
        "eps": 0.1,
        "bias_correction": False,
        "max_norm": 40.0,
    },
}


def preset_values(algorithm: type[Algorithm], name: str) -> dict[str, Any]:
    """From each class in turn, base first: the defaults that its `Config` declares, its "all", and its preset."""
    values = dict(PRESETS[name])
    for each in reversed(algorithm.__mro__):
        own = vars(each)
        if "Config" in own:
            declared = inspect.get_annotations(own["Config"])
            values |= {key: field.default for key, field in fields_in(own["Config"]).items() if key in declared}
        values |= {**own.get("presets", {}).get("all", {}), **own.get("presets", {}).get(name, {})}
    return values
