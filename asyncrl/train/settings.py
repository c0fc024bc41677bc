"""Every setting of a run, with its default and its range. docs/settings.md says what each one does."""

import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from asyncrl.core.checks import unknown

HOGWILD = ("a3c", "nstep-q", "one-step-q", "sarsa")
TRAINER = ("ppo", "impala", "dqn")
VALUE_BASED = ("nstep-q", "one-step-q", "sarsa", "dqn")

Check = Callable[[Any], Any]  # returns the clean value, or raises ValueError with what was wanted


def real(least: float = -math.inf, most: float = math.inf, *, above: bool = False) -> Check:
    def check(value: Any) -> float:
        if isinstance(value, numbers.Real) and not isinstance(value, bool):
            number = float(value)
            if math.isfinite(number) and least <= number <= most and not (above and number == least):
                return number
        low = f" above {least:g}" if above else f" from {least:g}" if least > -math.inf else ""
        raise ValueError(f"a number{low}" + (f" up to {most:g}" if most < math.inf else ""))

    return check


def integer(least: int, most: int = 2**63 - 1) -> Check:
    def check(value: Any) -> int:
        if isinstance(value, numbers.Real) and not isinstance(value, bool):
            number: Any = value
            if least <= number <= most and number == int(number):
                return int(number)
        raise ValueError(f"a whole number from {least:,}" + (f" up to {most:,}" if most < 2**62 else ""))

    return check


def of_type(kind: type, wanted: str) -> Check:
    def check(value: Any) -> Any:
        if not isinstance(value, kind):
            raise ValueError(wanted)
        return value

    return check


def one_of(*names: str) -> Check:
    def check(value: Any) -> str:
        if value not in names:
            raise LookupError(names)
        return value

    return check


def several(item: Check, least: int = 0, most: int = 100) -> Check:
    def check(value: Any) -> tuple[Any, ...]:
        if isinstance(value, str):
            value = [part.strip() for part in value.split(",") if part.strip()]
        values = tuple(map(item, value if isinstance(value, list | tuple) else [value]))
        if not least <= len(values) <= most:
            raise ValueError(f"a list of {least} values" if least == most else f"a list of {least} to {most} values")
        return values

    return check


def device_name(value: Any) -> str:
    kind, colon, index = str(value).partition(":")
    if not (kind in ("auto", "cpu", "cuda") and not colon) and not (kind == "cuda" and index.isdecimal()):
        raise ValueError("auto, cpu, cuda or cuda:N")
    return str(value)


def mask_source(value: Any) -> str:
    kind, _, name = text(value).partition(":")
    if value and not (kind in ("obs", "info", "method") and name):
        raise ValueError("obs:KEY, info:KEY or method:NAME")
    return value


def setting(default: Any, check: Check) -> Any:
    return field(default_factory=lambda: default, metadata={"check": check})


flag, text = of_type(bool, "true or false"), of_type(str, "text")
fraction, positive, width = real(0, 1), real(0, above=True), integer(1, 16_384)


@dataclass(frozen=True)
class Settings:
    # The run
    env: str = setting("", text)
    env_kwargs: Mapping[str, Any] = setting({}, of_type(Mapping, "a table of keyword arguments"))
    algo: str = setting("ppo", one_of(*TRAINER, *HOGWILD))
    preset: str = setting("auto", one_of("auto", "vector", "continuous", "image", "atari", "paper"))
    steps: int = setting(1_000_000, integer(1))
    target_return: float | None = setting(None, real())
    time_limit: float | None = setting(None, positive)
    seed: int = setting(0, integer(0))
    workers: int = setting(1, integer(0, 1024))
    device: str = setting("auto", device_name)
    threads: int = setting(1, integer(1, 1024))
    bf16: bool = setting(False, flag)
    pin: bool = setting(False, flag)
    max_restarts: int = setting(0, integer(0))
    stall_limit: float = setting(300.0, positive)
    log_seconds: float = setting(0.5, real(0))
    checkpoint_seconds: float = setting(30.0, real(0))
    tensorboard: bool = setting(False, flag)
    eval_episodes: int = setting(0, integer(0, 100_000))
    # The envs
    num_envs: int = setting(16, integer(1, 1_000_000))
    rollout: int = setting(16, integer(1, 100_000))
    mask: str = setting("", mask_source)
    info_last: tuple[str, ...] = setting((), several(text))
    info_sum: tuple[str, ...] = setting((), several(text))
    frame_size: int = setting(84, integer(8, 160))
    frame_stack: int = setting(4, integer(1, 16))
    life_loss: bool = setting(False, flag)
    fire_on_reset: bool = setting(False, flag)
    # The network
    hidden: tuple[int, ...] = setting((64, 64), several(width))
    activation: str = setting("tanh", one_of("tanh", "relu"))
    convs: tuple[tuple[int, ...], ...] = setting(((16, 6, 3), (32, 4, 2)), several(several(width, 3, 3)))
    image_features: int = setting(128, width)
    lstm: int = setting(0, integer(0, 4096))
    normalize_obs: bool = setting(False, flag)
    normalize_returns: bool = setting(False, flag)
    clip_rewards: bool = setting(False, flag)
    # The optimizer
    optimizer: str = setting("rmsprop", one_of("rmsprop", "adam"))
    lr: float = setting(1e-3, real(0, 10))
    lr_decay: bool = setting(False, flag)
    lr_halving_steps: int = setting(0, integer(0))
    eps: float = setting(1e-10, real(1e-30))
    bias_correction: bool = setting(True, flag)
    max_norm: float = setting(0.5, positive)
    sum_losses: bool = setting(False, flag)
    # The losses
    gamma: float = setting(0.99, fraction)
    lam: float = setting(1.0, fraction)
    value_weight: float = setting(0.5, real(0))
    entropy_weight: float = setting(0.0, real(0))
    normalize_advantages: bool = setting(False, flag)
    epochs: int = setting(4, integer(1, 1000))
    minibatches: int = setting(4, integer(1, 10_000))
    clip: float = setting(0.2, positive)
    epsilon: tuple[float, ...] = setting((0.01,), several(fraction, 1))
    epsilon_steps: int = setting(100_000, integer(1))
    target_steps: int = setting(2_000, integer(1))
    # Replay
    replay_size: int = setting(100_000, integer(1))
    replay_start: int = setting(1_000, integer(1))
    replay_ratio: float = setting(8.0, real(0, 10_000, above=True))
    batch_size: int = setting(128, integer(1, 1_000_000))
    n_step: int = setting(3, integer(1, 1000))
    priority_alpha: float = setting(0.0, fraction)
    priority_beta: float = setting(0.4, fraction)
    double: bool = setting(True, flag)
    dueling: bool = setting(True, flag)
    target_device: str = setting("auto", device_name)


CHECKS: dict[str, Check] = {each.name: each.metadata["check"] for each in fields(Settings)}


def checked(values: Mapping[str, Any]) -> dict[str, Any]:
    """Clean values, or a ValueError that names the first bad one."""
    clean = {}
    for name, value in values.items():
        if name not in CHECKS:
            raise ValueError(unknown("setting", name, CHECKS))
        try:
            clean[name] = None if value is None and name in ("target_return", "time_limit") else CHECKS[name](value)
        except LookupError as choices:
            raise ValueError(unknown(name, value, choices.args[0])) from None
        except ValueError as wanted:
            raise ValueError(f"{name} must be {wanted}; got {value!r}") from None
    return clean
