"""The envs as a run sees them: Atari preprocessed, wrapped as the user asked, and with training's checks."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from asyncrl.core.spaces import Leaf, Space
from asyncrl.runs.metrics import Restarts
from asyncrl.sampler.backends import Options
from asyncrl.sampler.backends.atari import atari_factory, is_atari
from asyncrl.sampler.backends.masks import INFO_MASKS
from asyncrl.sampler.backends.offers import count_choices
from asyncrl.sampler.backends.slots import Traits
from asyncrl.sampler.backends.stacks import stacked
from asyncrl.sampler.backends.suites import with_true_scores
from asyncrl.sampler.collect import Collector
from asyncrl.sampler.factories import EnvLike, Factory, factory_for, find_spec
from asyncrl.sampler.pool import Pool, Replaced
from asyncrl.sampler.random_play import random_rollouts
from asyncrl.sampler.shard import Sightings
from asyncrl.sampler.timing import Timing
from asyncrl.settings.fields import Settings, pick
from asyncrl.settings.schema import AtariConfig, EnvConfig, RunConfig
from asyncrl.train.wrapping import loaded_wrappers

Tasks = Sequence[EnvLike]
# A new run waits this many steps and seconds for a mask in an info: from one env, from a game, and if it was named.
ENV_PATIENCE, GAME_PATIENCE, NAMED_PATIENCE = (4, 1.0), (100, 1.0), (1000, 10.0)


class Probe(NamedTuple):
    """What one env has shown. `envs` are the ones that were probed, with any mask and frame stack that it had."""

    envs: "Envs"
    spaces: tuple[Space, Space]
    mask: str
    agents: int
    restarts: Restarts
    traits: Traits
    timing: Timing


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

    def probe(self, run: RunConfig, restarts: Restarts, *, is_new: bool = True, timed: bool = False) -> Probe:
        """Build one env in a worker, since some simulators cannot be built twice in a process, or before a fork.

        The mask of a policy that `is_new` may show only after some steps. A trained one has its own already. If the
        env is `timed` and does not wait, a few of the other tasks' are timed too.
        """
        options = {"seed": run.seed, "stall_limit": run.stall_limit, "on_worker_error": restarts.on_worker_error}
        probing = replace(self, options=replace(self.options, probing=True, timed=timed))
        with closing(probing.open(1, min(run.workers, 1), first=0, **options)) as pool:
            spaces = pool.observation_space, pool.action_space
            patience = self._patience(pool.traits) if is_new else (0, 0.0)
            seen = _look_at(pool, *patience)
            pool.close(graceful=True)
        if patience == NAMED_PATIENCE and not seen.mask:
            raise ValueError(f"mask={self.options.mask} was asked for, but no info had one. Have the reset give one.")
        if seen.mask and _lacks_mask(self.options, pool.traits):
            masked = replace(self, options=replace(self.options, mask=seen.mask))
            return masked.probe(run, restarts, is_new=False, timed=timed)
        is_as_seen = len(self.factories) == 1 and not (self.options.ignore_keys or spaces[0].ragged)
        envs = replace(self, frame_stack=max(self.frame_stack, seen.frame_stack if is_as_seen else 1))
        timing, tasks = seen.calls.judged(), len(self.factories)
        for task in sorted({1, tasks // 2, tasks - 1}) if timed and tasks > 1 else ():
            if not timing.waits:
                other = replace(self, factories=[self.factories[task]]).probe(run, restarts, is_new=False, timed=True)
                timing = max(timing, other.timing)
        mask = pool.mask or self.options.mask
        return Probe(envs, spaces, mask, pool.traits.agents, restarts, pool.traits, timing)

    def _patience(self, traits: Traits) -> tuple[int, float]:
        if self.options.mask in INFO_MASKS and len(self.factories) == 1:
            return NAMED_PATIENCE
        if _lacks_mask(self.options, traits):
            return GAME_PATIENCE if traits.names else ENV_PATIENCE
        return 0, 0.0


def _lacks_mask(options: Options, traits: Traits) -> bool:
    """Tell whether some discrete actions have no mask, and should get one that an info offers."""
    unmasked = any(count_choices(each.action_space) and not each.mask for each in traits.roles or [traits])
    return unmasked and options.inspects and not options.mask


def _look_at(pool: Pool, steps: int, seconds: float) -> Sightings:
    """Play at random until an info has a mask or the patience runs out, and until stack and timing are sure."""
    seen = pool.sightings()
    if not (seen.steps_needed or steps or pool.options.timed or _lacks_mask(pool.options, pool.traits)):
        return seen
    collector = Collector(pool, 1, 1.0)
    collector.resume()
    rollouts, deadline = random_rollouts(collector, 0), time.monotonic() + seconds
    with suppress(Replaced):
        for step in count():
            seen = pool.sightings()
            waits = not seen.mask and step < steps and time.monotonic() < deadline
            would_be_illegal = seen.mask and _lacks_mask(pool.options, pool.traits)
            is_timing = pool.options.timed and seen.calls.are_too_few()
            if would_be_illegal or not (waits or is_timing or step < seen.steps_needed):
                if seen.calls.is_reset_in_doubt():
                    collector.resume(restart=True)
                    return seen._replace(calls=pool.sightings().calls)
                return seen
            next(rollouts)
    return seen._replace(frame_stack=1)


def as_tasks(env: EnvLike | Tasks | None) -> Tasks:
    return list(env) if isinstance(env, list | tuple) else [env] if env else []  # type: ignore[list-item]


def is_atari_game(tasks: Tasks, settings: Settings) -> bool:
    """Tell whether the envs are Atari ids whose screens, and not their RAM, are the observations."""
    config = pick(EnvConfig, settings)
    specs = [find_spec(task) for task in tasks]
    screens = (
        spec and is_atari(spec) and (spec.kwargs | dict(config.env_kwargs)).get("obs_type") != "ram" for spec in specs
    )
    return all(screens) and (config.adapt_env or not config.batched)


def own_threshold(tasks: Tasks, settings: Settings) -> float | None:
    """Return the return at which an id counts as solved, if nothing has been done that could make it another task."""
    spec = find_spec(tasks[0]) if len(tasks) == 1 else None
    is_changed = settings["env_kwargs"].keys() - {"render_mode"} or settings["wrappers"]
    return None if not spec or is_changed or spec.reward_threshold is None else float(spec.reward_threshold)


def _atari_factory(task: EnvLike, config: EnvConfig, atari: AtariConfig) -> Factory:
    """One game gets the native preprocessing, and a batch gets the same from ale-py."""
    size, stack, lives, fire = atari.frame_size, config.frame_stack, atari.life_loss, atari.fire_on_reset
    if config.batched:
        frames = {"img_height": size, "img_width": size, "stack_num": stack}
        play = {"life_loss_info": lives, "use_fire_reset": fire, "reward_clipping": False}
        return factory_for(task, {**frames, **play, **config.env_kwargs}, batched=True)
    skip = atari.fixed_skip or None
    return atari_factory(
        task, config.env_kwargs, frame_skip=skip, size=size, stack=stack, life_loss=lives, fire_on_reset=fire
    )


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
        factories = [_atari_factory(task, config, atari) for task in tasks]
    else:
        factories = [factory_for(task, config.env_kwargs, batched=config.batched) for task in tasks]
    if wrappers := loaded_wrappers(config.wrappers, config.wrapper_kwargs):
        factories = [partial(_wrapped, factory, wrappers) for factory in factories]
    if config.frame_stack > 1 and config.adapt_env and not atari:
        factories = [partial(stacked, factory, config.frame_stack, config.mask) for factory in factories]
    if config.batched:
        factories = [partial(with_true_scores, factory) for factory in factories]
    options = Options(
        batched=config.batched,
        strict=True,
        max_items=config.max_items,
        ignore_keys=config.ignore_keys,
        mask=config.mask,
        inspects=config.adapt_env,
        info_last=config.info_last,
        info_sum=config.info_sum,
        teams=True,
        game_state=game_state,
    )
    is_native = atari and not (wrappers or config.batched)
    return Envs(factories, options, atari is not None, config.frame_stack if atari and is_native else 1)


def _outline(leaf: Leaf, action: bool, exact: bool) -> str:
    """Describe what a network depends on, and with `exact` also what the numbers mean to it."""
    if leaf.kind in ("Text", "Sequence", "Stack"):  # No weight depends on its length.
        return f"{leaf.label} {'Text' if leaf.kind == 'Text' else 'Sequence'}".strip()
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
    """Say how an env's spaces differ from a checkpoint's, or return "" if they do not."""
    for action, name in enumerate(("observations", "actions")):
        now, then = (
            [(leaf.path, _outline(replace(leaf, path=()), bool(action), exact)) for leaf in each[action].units]
            for each in (ours, saved)
        )
        if now != then:
            a, b = (
                ", ".join(_outline(leaf, bool(action), exact) for leaf in each[action].units) for each in (ours, saved)
            )
            return f"the env's {name} are {a:.300}, and the checkpoint's were {b:.300}"
    return ""
