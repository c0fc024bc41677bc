"""A gymnasium VectorEnv, which steps many copies in one call. Nothing here loops over the copies."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from asyncrl.core.checks import Mismatch, conform
from asyncrl.core.padding import padded
from asyncrl.core.spaces import nest
from asyncrl.sampler.backends.infos import Found, locate
from asyncrl.sampler.backends.slots import (
    Info,
    MultiSlotBackend,
    Options,
    Seed,
    Step,
    Traits,
    reset_result,
    step_result,
)
from asyncrl.sampler.backends.suites import apart, is_atari_batch, scores_and_lives, seeded
from asyncrl.sampler.backends.wrappers import layers
from asyncrl.sampler.layout import Layout, as_rows, paths_in

BOOL = np.dtype(bool)
FLOAT = np.dtype(float)


def _spread(value: Any, chosen: np.ndarray) -> Any:
    """Give each array in a nested value a row for every copy. The arrays come with rows for the `chosen` only."""
    if isinstance(value, dict):
        return {key: _spread(part, chosen) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(_spread(part, chosen) for part in value)
    if not isinstance(value, np.ndarray) or value.shape[:1] != (chosen.sum(),):
        return value
    rows = np.zeros((len(chosen), *value.shape[1:]), value.dtype)
    rows[chosen] = value
    return rows


class VectorBackend(MultiSlotBackend):
    """Steps a batched env, which resets its copies in the autoreset mode that it declares.

    In next-step mode a copy is absent for the step that resets it: no env says whether it honours a `reset_mask`, and
    one that does not would restart every copy. With `metadata["can_be_absent"]`, its info says which slots are absent.
    """

    def __init__(self, env: gym.vector.VectorEnv, copies: int, first: int, options: Options) -> None:
        super().__init__(env, options, copies)
        if env.num_envs != copies:
            raise Mismatch(f"its factory was given num_envs={copies}, and returned {env.num_envs} envs")
        if "autoreset_mode" not in env.metadata:
            raise Mismatch('its metadata must say when it resets a copy, as in {"autoreset_mode": "NextStep"}')
        self.first = first  # It is 0 once the copies have seeds of their own.
        self.mode = AutoresetMode(env.metadata["autoreset_mode"])
        self.marks_absence = bool(env.metadata.get("can_be_absent"))
        self.traits = Traits(
            self.as_seen(env.single_observation_space)[0],
            env.single_action_space,
            dict(env.metadata),
            env.render_mode,
            self.mask_for(env.single_observation_space, env.single_action_space),
            can_be_absent=self.marks_absence or self.mode is AutoresetMode.NEXT_STEP,
            holds=self.marks_absence,
            autoreset_mode=self.mode,
            atari=is_atari_batch(env.unwrapped),
        )
        self.acting = np.ones(copies, bool)
        self.lengths = np.zeros(copies, np.int64)  # counted only under max_episode_steps

    def prepare(self, layout: Layout) -> None:
        super().prepare(layout)
        self.counts_scores = self.traits.atari and self.options.strict
        self.log.is_used |= self.counts_scores
        # A wrapper's results are not its env's, so only the outermost object counts.
        self.in_place = hasattr(type(self.env), "write_into")
        is_whole = paths_in(self.env.single_observation_space) == [leaf.path for leaf in layout.obs.leaves]
        if self.in_place and (layout.obs.ragged or not is_whole):
            raise Mismatch(
                "it has a write_into method, so every part of its observation must have a fixed size, and be used"
            )

    def lend(self, obs: list[np.ndarray], rewards: np.ndarray, terminated: np.ndarray, truncated: np.ndarray) -> None:
        """Give the env the arrays for its results. Before a partial reset, `obs` holds the last observations."""
        self.obs = obs
        self.env.write_into(self.layout.obs.nest(obs), rewards, terminated, truncated)

    def reset(self, chosen: np.ndarray, seed: Seed = None, options: dict[str, Any] | None = None) -> Info:
        if chosen.all() or self.env.metadata.get("honours_reset_mask"):
            return self._reset(chosen, seed, options)
        # No env declares that it ignores a reset_mask, but the other copies' observations show it.
        before = self._bytes_of(~chosen)
        info = self._reset(chosen, seed, options)
        if self._bytes_of(~chosen) != before:
            raise Mismatch(
                f"{type(self.env.unwrapped).__name__} ignores reset_mask: it also restarted copies that were not "
                "chosen. Reset all of a worker's copies together, or leave batched=True out. If it only drew their "
                "observations anew, set its metadata['honours_reset_mask'] to True."
            )
        return info

    def _bytes_of(self, slots: np.ndarray) -> list[bytes]:
        return [leaf[slots].tobytes() for leaf in self.obs[: self.layout.mask_index]]

    def _reset(self, chosen: np.ndarray, seed: Seed = None, options: Info | None = None) -> Info:
        if not chosen.all():
            options = {**(options or {}), "reset_mask": chosen.copy()}
        self.env, env_seed = seeded(self.env, seed, chosen) if seed is not None else (apart(self.env, self.first), None)
        self.first = 0
        obs, info = reset_result(self.env.reset(seed=env_seed, options=options))
        parts = padded(self.layout.carried, obs, "its observation", batched=True)
        chosen_rows_only = not chosen.all() and all(len(part) == chosen.sum() for part in parts)  # as from EnvPool
        if chosen_rows_only:
            obs, info = _spread((obs, info), chosen)
        self.acting = self._flags("info['acting']", info["acting"]) if self.marks_absence else self.acting | chosen
        leaves = self._leaves(obs, info, self.acting & chosen)
        if chosen_rows_only:
            for leaf, old in zip(leaves, self.obs, strict=True):
                leaf[~chosen] = old[~chosen]
        elif self.mask and not chosen.all():  # the info is of the chosen copies alone
            leaves[self.layout.mask_index][~chosen] = self.obs[self.layout.mask_index][~chosen]
        self.obs = leaves
        self.lengths[chosen] = 0
        self.log.take(np.flatnonzero(chosen))
        return info

    def step(self, actions: list[np.ndarray], rollout: bool) -> Step:
        if self.in_place:  # Native code would misread any dtype but the declared one.
            pairs = zip(self.layout.actions.leaves, actions, strict=True)
            actions = [conform(f"actions{leaf.label}", x, x.shape, leaf.dtype) for leaf, x in pairs]
        obs, rewards, terminated, truncated, info = step_result(self.env.step(nest(self.layout.action_tree, actions)))
        rewards = conform("its reward", rewards, self.acting.shape, FLOAT)
        terminated = self._flags("its terminated", terminated)
        truncated = self._flags("its truncated", truncated)
        self.present = self.acting
        self.ended = terminated | truncated
        if self.marks_absence:
            self.present = self._flags("info['present']", info["present"])
            self.acting = self._flags("info['acting']", info["acting"])
        elif self.mode is not AutoresetMode.SAME_STEP:
            self.acting = ~self.ended
        self.obs = self._leaves(obs, info, self.acting)
        if not rollout:
            return Step(rewards, terminated, truncated, self.present, info)

        self.log.add(info, self.find)
        over = self.ended & self.present
        life_lost = None
        if self.counts_scores:
            scores, life_lost = scores_and_lives(self.env.unwrapped, terminated, info)
            terminated = terminated | life_lost
            over &= ~life_lost
            self.log.count("return", self.present, scores[self.present])
        if self.options.max_episode_steps:
            self.lengths += self.present
            cut = (self.lengths == self.options.max_episode_steps) & ~over
            self.log.count("cut", cut)
            life_lost = None if life_lost is None else life_lost & ~cut
            truncated = truncated | cut
            over |= cut
            self.lengths[over] = 0
        finals = self._finals(self.wanted_finals(terminated, truncated & self.present), info)
        report = self.report(info, np.flatnonzero(over))
        all_over_and_some_cut = self.options.max_episode_steps and over.all() and not self.ended.all()
        if all_over_and_some_cut or (self.mode is AutoresetMode.DISABLED and over.any()):
            # The env may clear its own arrays as it resets.
            rewards, terminated, truncated = rewards.copy(), terminated.copy(), truncated.copy()
            self._reset(over)
        elif self.mask and not self.marks_absence:
            self.obs[self.layout.mask_index][~self.acting] = 1
        return Step(rewards, terminated, truncated, self.present, report, finals, life_lost)

    def _flags(self, name: str, values: object) -> np.ndarray:
        return conform(name, values, (self.num_slots,), BOOL)

    def _leaves(self, obs: Any, info: Info, needs_mask: np.ndarray) -> list[np.ndarray]:
        carried = self.layout.carried
        parts = zip(carried.leaves, padded(carried, obs, "its observation", batched=True), strict=True)
        leaves = [as_rows(leaf, part, self.num_slots) for leaf, part in parts]
        if self.watches_infos and info:
            self.watch(info)
        if self.mask:
            leaves.insert(self.layout.mask_index, self.mask.read(obs, info, self._mask_from, needs_mask))
        return leaves

    def _mask_from(self, method: str) -> Any:
        if hasattr(self.env.unwrapped, "call") and not any(hasattr(layer, method) for layer in layers(self.env)):
            return np.fromiter(self.env.unwrapped.call(method), object)
        return super().call(method)[0]

    def _finals(self, slots: np.ndarray, info: Info) -> tuple[np.ndarray, list[np.ndarray]] | None:
        if not len(slots):
            return None
        finals = [leaf[slots] for leaf in self.obs]
        if self.mode is AutoresetMode.SAME_STEP and (replaced := self.ended[slots]).any():
            for final, rows in zip(finals, self._from_final_obs(slots[replaced], info), strict=True):
                final[replaced] = rows
        return slots, finals

    def _from_final_obs(self, slots: np.ndarray, info: Info) -> list[np.ndarray]:
        if "final_obs" not in info:
            raise Mismatch("it resets in the same step, so its info must have an ended episode's 'final_obs'")
        final_obs = info["final_obs"]
        carried = self.layout.carried
        if getattr(final_obs, "dtype", None) == np.dtype(object):  # one observation, or None, for each copy
            parts: Any = zip(*(padded(carried, obs, "its final_obs") for obs in final_obs[slots]), strict=True)
        else:
            parts = [np.asarray(part)[slots] for part in padded(carried, final_obs, "its final_obs", batched=True)]
        leaves = [as_rows(leaf, part, len(slots)) for leaf, part in zip(carried.leaves, parts, strict=True)]
        if self.mask:  # a method would give the next episode's mask, so that one is all true
            unneeded = np.zeros(self.num_slots, bool)
            if self.mask.kind == "obs":
                rows = self.mask.read(self.layout.obs.nest(leaves), {}, lambda name: None, unneeded[slots])
            else:
                rows = self.mask.read(None, info.get("final_info", {}), lambda name: None, unneeded)[slots]
            leaves.insert(self.layout.mask_index, rows)
        return leaves

    def find(self, info: Any, key: str) -> Iterator[Found]:
        sources = [(info, self.present)]
        if self.mode is AutoresetMode.SAME_STEP and "final_info" in info:
            sources = [(info, self.present & ~self.ended), (info["final_info"], self.ended)]
        for source, wanted in sources:
            if found := locate(source, key):
                holder, name = found
                slots = np.flatnonzero(wanted & holder.get(f"_{name}", True))
                values = np.asarray(holder[name])
                if values.shape[:1] != wanted.shape:
                    raise Mismatch(f"its info[{key!r}] needs a row for each of {len(wanted)} envs, got {values!r:.80}")
                if len(slots):  # gymnasium keeps numpy's booleans in an array of objects
                    yield slots, np.array(values[slots].tolist()) if values.dtype == object else values[slots]

    def seed_from(self, seeds: list[int | None]) -> Seed:
        """Pass consecutive seeds as their first, since one number is the only form that most batched envs take."""
        first = seeds[0]
        usual = [None] * len(seeds) if first is None else list(range(first, first + len(seeds)))
        return first if seeds == usual else seeds

    def who(self, number: int, slot: int | None) -> str:
        return f"the batch of envs from {number}" if slot is None else f"env {number + slot}"

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Return a result for each copy if the env has its own `call`, or renders. Otherwise it returns just one."""
        if hasattr(self.env.unwrapped, "call"):
            return list(self.env.unwrapped.call(name, *args, **kwargs))
        results = super().call(name, *args, **kwargs)
        return list(results[0]) if name == "render" and results[0] is not None else results

    def set_attr(self, name: str, value: object) -> None:
        """A list has one value for each copy."""
        if hasattr(self.env.unwrapped, "set_attr"):
            self.env.unwrapped.set_attr(name, value)
        else:
            super().set_attr(name, np.array(value) if isinstance(value, list) else value)
