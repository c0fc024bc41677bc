"""The envs as a run sees them: Atari preprocessed, wrapped as the user asked, and with training's checks."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from asyncrl.core.spaces import Leaf, Space
from asyncrl.runs.metrics import Restarts
from asyncrl.sampler.backends import Options
from asyncrl.sampler.backends.atari import atari_factory, is_atari
from asyncrl.sampler.backends.slots import Traits
from asyncrl.sampler.factories import EnvLike, Factory, factory_for, find_spec
from asyncrl.sampler.pool import Pool
from asyncrl.settings.fields import Settings, pick
from asyncrl.settings.schema import AtariConfig, EnvConfig, RunConfig
from asyncrl.train import user_code

Tasks = Sequence[EnvLike]


class Probe(NamedTuple):
    """One env has shown this much of itself."""

    spaces: tuple[Space, Space]
    mask: str
    agents: int
    warnings: list[str]
    advice: list[str]
    restarts: Restarts
    traits: Traits


@dataclass(frozen=True)
class Envs:
    """The envs take the `factories`, one for each task, in turn."""

    factories: list[Factory]
    options: Options
    atari: bool
    frame_stack: int  # This is above 1 if an observation is known to be a stack of frames.

    def open(self, count: int, workers: int, *, first: int = 0, **options: Any) -> Pool:
        factories = [self.factories[index % len(self.factories)] for index in range(first, first + count)]
        return Pool(factories, workers, options=self.options, **options)

    def capped(self, max_episode_steps: int) -> "Envs":
        return replace(self, options=replace(self.options, max_episode_steps=max_episode_steps))

    def probe(self, run: RunConfig, restarts: Restarts) -> Probe:
        """Builds one env in a worker, since some simulators cannot be built twice in a process, or before a fork."""
        options = {"seed": run.seed, "stall_limit": run.stall_limit, "on_worker_error": restarts.on_worker_error}
        with closing(self.open(1, min(run.workers, 1), first=0, **options)) as pool:
            spaces = pool.observation_space, pool.action_space
            warn_of = [f"the network does not see obs{label}, which has no fixed size" for label in pool.left_out]
            warn_of += normalizer_warnings(pool)
            advice = [f"The env has an action mask that is not used: try --set mask={x}." for x in _unused_masks(pool)]
            pool.close(graceful=True)
        return Probe(spaces, pool.mask, pool.traits.agents, warn_of, advice, restarts, pool.traits)


def _unused_masks(pool: Pool) -> list[str]:
    is_masked = pool.mask or any(role.mask for role in pool.traits.roles)
    if is_masked or all(leaf.kind == "Box" for leaf in pool.action_space.leaves):
        return []
    paths = [leaf.path for leaf in pool.observation_space.leaves if "action_mask" in leaf.path]
    found = {"obs:" + ".".join(map(str, path[: path.index("action_mask") + 1])) for path in paths}
    found |= {f"info:{key}" for key in pool.info_keys() & {"action_mask", "action_masks"}}
    return sorted(found | {f"method:{name}" for name in ("action_mask", "action_masks") if pool.has_attr(name)})


def normalizer_warnings(pool: Pool) -> list[str]:
    """gymnasium's normalising wrappers keep running statistics in each env, where no checkpoint holds them."""
    texts = {
        "obs_rms": "the statistics of the env's NormalizeObservation wrapper are not saved, so a resumed or evaluated "
        "policy sees other inputs than it learnt on. Remove the wrapper, and set normalize_obs=true.",
        "return_rms": "the env's NormalizeReward wrapper rescales the returns that are reported, by statistics that "
        "are not saved. Remove the wrapper, and set normalize_returns=true.",
    }
    return [text for name, text in texts.items() if pool.has_attr(name)]


def as_tasks(env: EnvLike | Tasks | None) -> Tasks:
    return list(env) if isinstance(env, list | tuple) else [env] if env else []  # type: ignore[list-item]


def is_atari_game(tasks: Tasks, settings: Settings) -> bool:
    """An Atari id gets the native preprocessing, unless its RAM or its own vector env is asked for."""
    config = pick(EnvConfig, settings)
    specs = [find_spec(task) for task in tasks]
    return all(map(is_atari, specs)) and config.env_kwargs.get("obs_type") != "ram" and not config.batched


def _wrapped(factory: Factory, wrappers: list[Callable[[Any], Any]], **kwargs: Any) -> Any:
    env = factory(**kwargs)
    for wrapper in wrappers:
        env = wrapper(env)
    return env


def envs_for(tasks: Tasks, settings: Settings, game_state: bool = False) -> Envs:
    config = pick(EnvConfig, settings)
    if both := set(config.info_last) & set(config.info_sum):
        raise ValueError(f"{sorted(both)} cannot be in both info_last and info_sum")
    if config.batched and len(tasks) > 1:
        raise ValueError("batched takes one env, and not a list")
    atari = pick(AtariConfig, settings) if is_atari_game(tasks, settings) else None
    if atari:
        frames = partial(atari_factory, size=atari.frame_size, stack=atari.frame_stack, life_loss=atari.life_loss)
        factories = [frames(task, config.env_kwargs, fire_on_reset=atari.fire_on_reset) for task in tasks]
    else:
        factories = [factory_for(task, config.env_kwargs, batched=config.batched) for task in tasks]
    if wrappers := [user_code.load(name) for name in config.wrappers]:
        factories = [partial(_wrapped, factory, wrappers) for factory in factories]
    options = Options(
        batched=config.batched, strict=True, mask=config.mask, info_last=config.info_last, info_sum=config.info_sum
    )
    options = replace(options, teams=True, game_state=game_state)
    return Envs(factories, options, atari is not None, atari.frame_stack if atari and not wrappers else 1)


def _outline(leaf: Leaf, action: bool, exact: bool) -> str:
    """Describes what a network depends on, and with `exact` also what the numbers mean to it."""
    text = f"{leaf.label} {leaf.kind}{leaf.shape if leaf.kind == 'Box' else tuple(leaf.counts())}".strip()
    low, high = leaf.bounds()
    if not exact:
        return text
    if leaf.kind != "Box":
        return f"{text} from {low.tolist()}"
    if action:
        with np.errstate(over="ignore"):
            text += f" from {low.astype(np.float32).tolist()} to {high.astype(np.float32).tolist()}"
    return text + (" of whole numbers" if leaf.dtype.kind != "f" and (action or leaf.dtype == np.uint8) else "")


def space_difference(ours: tuple[Space, Space], saved: tuple[Space, Space], *, exact: bool) -> str:
    """Says how an env's spaces differ from a checkpoint's, or returns "" if they do not."""
    for action, name in enumerate(("observations", "actions")):
        now, then = (
            [(leaf.path, _outline(replace(leaf, path=()), bool(action), exact)) for leaf in each[action].leaves]
            for each in (ours, saved)
        )
        if now != then:
            a, b = (
                ", ".join(_outline(leaf, bool(action), exact) for leaf in each[action].leaves) for each in (ours, saved)
            )
            return f"the env's {name} are {a:.300}, and the checkpoint's were {b:.300}"
    return ""
