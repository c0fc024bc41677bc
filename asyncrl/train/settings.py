"""The settings of a run and of its envs, and how the user's values combine with a preset."""

import math
import secrets
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, TypeAlias

from asyncrl.algos import BUILT_IN
from asyncrl.algos.algorithm import Algorithm
from asyncrl.algos.context import NetworkConfig, RewardConfig
from asyncrl.algos.device_replay import ReplayConfig
from asyncrl.algos.flat_optimizer import OptimizerConfig
from asyncrl.algos.presets import preset_values
from asyncrl.core.checks import unknown
from asyncrl.core.fields import Field, checked, fields_in, setting
from asyncrl.core.spaces import Space
from asyncrl.nets.encoders import OneHot, image_of

Settings: TypeAlias = dict[str, Any]  # every key of a run, in one flat table
Preset: TypeAlias = Literal["auto", "vector", "continuous", "grid", "image", "atari", "atari-large", "paper"]
RETIRED = {"target_device": Field("auto", str)}  # still accepted: a target network sits on the trainer's device
EPS = {"adam": 1e-6, "soap": 3e-5}  # outside the root, unlike RMSProp's
GRID_SIDE = 16  # an image with a shorter side is a board or a map, where every cell counts


@dataclass(frozen=True)
class RunConfig:
    algo: str = setting("ppo", "a built-in algorithm's name, or `FILE.py:Class`")
    model: str = setting("", "your own encoder's factory, as `FILE.py:name`")
    preset: Preset = setting("auto", "the values that the user does not give; `auto` goes by the env's spaces")
    steps: int = setting(1_000_000, "agent actions in all, never skipped frames. A run ends with a whole rollout", 1)
    target_return: float | None = setting(None, "stops once the last 100 episodes' mean reaches it")
    time_limit: float | None = setting(None, "stops this many seconds after the first env step", 0, above=True)
    seed: int = setting(0, "random unless given", 0)
    workers: int = setting(1, "processes, by the cores unless given; 0 runs everything in one", 0, 1024)
    num_envs: int = setting(16, "the envs that feed each learner: a Hogwild worker, or a rank's trainer", 1, 1_000_000)
    rollout: int = setting(16, "the steps of each env in a rollout", 1, 100_000)
    pin: bool = setting(False, "binds each worker to a core, and each rank to its share of them")
    max_restarts: int = setting(0, "failed workers to replace before giving up", 0)
    stall_limit: float = setting(300.0, "seconds that a worker may stand still", 0, above=True)
    log_seconds: float = setting(0.5, "between rows of metrics", 0)
    log_steps: int = setting(0, "above 0, a row comes at each multiple of this many steps instead", 0)
    checkpoint_seconds: float = setting(30.0, "between checkpoints", 0)
    tensorboard: bool = setting(False, "also writes the metrics to the run folder's `tensorboard/`")
    eval_episodes: int = setting(
        0, "above 0, a low-priority process scores the newest weights over this many, as `eval_return`", 0, 100_000
    )


@dataclass(frozen=True)
class TrainerConfig:
    device: str = setting("auto", "`cpu`, `cuda`, `cuda:N`, or `auto` for a GPU where it should be faster")
    threads: int = setting(1, "that a CPU trainer learns with. More help a large network, given the cores", 1, 1024)
    bf16: bool = setting(False, "bfloat16 autocast, on CUDA")
    graphs: bool | Literal["auto"] = setting(
        "auto", "CUDA graphs; `auto` takes them unless your own code would be in one"
    )
    on_policy: bool = setting(False, "finishes learning from each rollout before the next starts, so there is no lag")


@dataclass(frozen=True)
class EnvConfig:
    env: str | tuple[str, ...] = setting("", "the env's name, or several")
    env_kwargs: Mapping[str, Any] = setting({}, "its keyword arguments (`--env-arg KEY=VALUE`)")
    wrappers: tuple[str, ...] = setting((), "each `module:Name` or `FILE.py:name`, the innermost first (`--wrapper`)")
    batched: bool = setting(False, "each worker builds one vector env, as `factory(num_envs=k)`")
    mask: str = setting("", "where the action mask is: `obs:KEY`, `info:KEY` or `method:NAME`")
    info_last: tuple[str, ...] = setting((), "`info` keys whose last value in an episode is logged as `info/KEY`")
    info_sum: tuple[str, ...] = setting((), "those whose sum is. Dots reach into nested keys")


@dataclass(frozen=True)
class AtariConfig:
    frame_size: int = setting(84, "the side of a frame", 8, 160)
    frame_stack: int = setting(4, "frames in an observation", 1, 16)
    life_loss: bool = setting(False, "a lost life ends the return. Reported returns are whole, unclipped games")
    fire_on_reset: bool = setting(False, "presses FIRE at the start of each episode")


GROUPS = RunConfig, TrainerConfig, EnvConfig, AtariConfig, NetworkConfig, RewardConfig, OptimizerConfig, ReplayConfig


def fields_for(algorithm: type[Algorithm]) -> dict[str, Field]:
    """The shared keys, and the algorithm's own."""
    return {name: field for config in (*GROUPS, algorithm.Config) for name, field in fields_in(config).items()}


@cache
def built_in_fields() -> dict[str, Field]:
    return {name: field for each in BUILT_IN.values() for name, field in fields_for(each).items()} | RETIRED


def cleaned(values: Mapping[str, Any], algorithm: type[Algorithm]) -> Settings:
    """Clean values, or a ValueError that names the first bad one. Another algorithm's keys pass."""
    fields = built_in_fields() | fields_for(algorithm)
    for name in values:
        if name not in fields:
            raise ValueError(unknown("setting", name, fields))
    clean = {name: checked(name, value, fields[name]) for name, value in values.items()}
    kind, colon, index = clean.get("device", "auto").partition(":")
    if not (index.isdecimal() and kind == "cuda" if colon else kind in ("auto", "cpu", "cuda")):
        raise ValueError(f"device must be auto, cpu, cuda or cuda:N; got {clean['device']!r}")
    kind, _, name = clean.get("mask", "").partition(":")
    if clean.get("mask") and not (kind in ("obs", "info", "method") and name):
        raise ValueError(f"mask must be obs:KEY, info:KEY or method:NAME; got {clean['mask']!r}")
    return clean


def choose_preset(spaces: tuple[Space, Space], channels: str) -> tuple[str, str]:
    """A preset for an env that is no Atari game, and why."""
    images = [image for leaf in spaces[0].leaves if (image := image_of(leaf, channels))]
    if any(min(image.rows, image.columns) >= GRID_SIDE for image in images):
        return "image", "the observation has an image"
    if images:
        return "grid", "the observation has a small image"
    if any(leaf.kind == "Box" for leaf in spaces[1].leaves):
        return "continuous", "no image, and Box actions"
    return "vector", "no image, and discrete actions"


def resolve(
    given: Settings, algorithm: type[Algorithm], preset: str, spaces: Space | None, own_model: bool, cores: int
) -> Settings:
    """The user's values on top of the preset. `spaces` is None for an Atari game, where they follow the settings.

    The cores decide the number of workers, and nothing about what a trainer learns from.
    """
    values = {name: field.default for name, field in fields_for(algorithm).items()}
    if own_model or not spaces or all(image_of(leaf, given.get("channels", "auto")) for leaf in spaces.leaves):
        values["hidden"] = ()
    chosen = cleaned(preset_values(algorithm, preset), algorithm)
    values |= chosen
    if "gamma" in given:
        values["horizon"] = 0.0
    if algorithm.hogwild:
        values["workers"] = cores
        if preset != "paper" and (workers := given.get("workers", cores)) > 2:
            values["lr"] *= math.sqrt(2 / workers)  # each gradient is `workers` updates stale when it is applied
    else:  # a trainer is busy enough to need a core of its own, unless the envs are slow
        values["workers"] = min(max(cores - bool(spaces), 1), given.get("num_envs", values["num_envs"]))
    if "eps" not in chosen or preset == "paper":
        values["eps"] = EPS.get(given.get("optimizer", values["optimizer"]), values["eps"])
    return {**values, "seed": secrets.randbelow(2**31), **given, "preset": preset}


def idle_keys(settings: Settings, algorithm: Algorithm, game: bool) -> dict[str, str]:
    """The settings that do nothing in this run, each with the reason."""
    context, name = algorithm.context, settings["algo"]
    has_image = any(image_of(leaf, "shorter") for leaf in context.observation_space.leaves)
    has_one_hot = any(isinstance(part, OneHot) for part in context.inputs) and algorithm.policy.encoder.model is None
    rules: list[tuple[bool, Collection[str], str]] = [
        (not game, fields_in(AtariConfig), "the env is no Atari game"),
        (algorithm.hogwild, ("threads", "bf16", "graphs", "on_policy", "save_replay"), f"{name} runs in Hogwild mode"),
        (not context.replays, fields_in(ReplayConfig), f"{name} has no replay memory"),
        (bool(context.replays), ("horizon",), f"{name} learns from a replay memory"),
        (not has_image, ("channels", "pixel_floor"), "the observation has no image"),
        (not has_one_hot, ("scale_one_hot",), "no Discrete observation goes through the built-in network"),
        (not algorithm.policy.encoder.cnns, ("convs", "image_features"), "no image goes through the built-in network"),
        (not any("log_std" in key for key in algorithm.state_dict()), ("action_std",), "no action has such noise"),
        (settings["optimizer"] != "rmsprop", ("bias_correction",), "the optimizer is not RMSProp"),
    ]
    idle = {key: f"{name} does not use it" for key in settings if key not in fields_for(type(algorithm))}
    idle |= {key: why for applies, keys, why in rules if applies for key in keys}
    return {key: why for key, why in idle.items() if key not in fields_in(algorithm.Config)}


def warn_of_idle(given: Collection[str], idle: Mapping[str, str]) -> None:
    for name in given:
        if name in idle:
            warnings.warn(f"the setting {name} has no effect here: {idle[name]}", stacklevel=2)


def lists_everything(values: Collection[str]) -> bool:
    """Whether these are a run's settings in full, as `Result.settings` and format 1's settings.toml hold them."""
    return {"epochs", "epsilon", "replay_size", "frame_size", "target_device", "log_seconds"} <= set(values)
