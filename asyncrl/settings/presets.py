"""The values that each kind of env calls for, whatever the algorithm. An algorithm's own `presets` go on top."""

import inspect
from collections.abc import Mapping
from typing import TypeAlias

from asyncrl.core.spaces import Space, image_of
from asyncrl.settings.fields import Settings, fields_in

Presets: TypeAlias = Mapping[str, Mapping[str, object]]
MOST_SMALL = 8  # A small task has at most this many numbers in an observation and an action together.
LIBRARIES = ("cleanrl", "sb3")  # Only an algorithm that names one of these presets has it.
GRID_SIDE = 16  # An image with a shorter side is taken for a board or a map, where every cell counts.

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
    "paper": {  # Mnih et al. 2016 count frames, and a step here is four of them.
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


def preset_for(spaces: tuple[Space, Space], channels: str) -> tuple[str, str]:
    """Return the preset for an env that is no Atari game, and the reason for it."""
    images = [image for leaf in spaces[0].units if (image := image_of(leaf, channels))]
    if any(min(image.rows, image.columns) >= GRID_SIDE for image in images):
        return "image", "the observation has an image"
    if images:
        return "grid", "the observation has a small image"
    if any(leaf.kind == "Box" for leaf in spaces[1].leaves):
        return "continuous", "no image, and Box actions"
    return "vector", "no image, and discrete actions"


def is_small(spaces: tuple[Space, Space]) -> bool:
    """Tell whether an observation and an action are only a few real numbers in all, as a pendulum's are."""
    leaves = [leaf for space in spaces for leaf in space.leaves]
    return all(leaf.kind == "Box" for leaf in leaves) and sum(leaf.size for leaf in leaves) <= MOST_SMALL


def preset_values(algorithm: type, name: str, kind: str = "") -> Settings:
    """Each class adds, from the base class down, its `Config`'s own defaults, its "all", `name` and "name/kind"."""
    values = dict(PRESETS.get(name, {}))
    for each in reversed(algorithm.__mro__):
        own = vars(each)
        if "Config" in own:
            declared = inspect.get_annotations(own["Config"])
            values |= {key: field.default for key, field in fields_in(own["Config"]).items() if key in declared}
        presets = own.get("presets", {})
        values |= {**presets.get("all", {}), **presets.get(name, {}), **presets.get(f"{name}/{kind}", {})}
    return values
