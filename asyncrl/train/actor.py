"""Acting: from the ring to `Algorithm.act` and back, keeping on the device what the learner will need."""

import time
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from asyncrl.algos.acting import NativeAct, native_act
from asyncrl.algos.algorithm import Algorithm
from asyncrl.core.rollout import Rollout
from asyncrl.core.spaces import Space
from asyncrl.devices.device import CPU, Device, host_copy
from asyncrl.learning.batch import Batch, Ends
from asyncrl.nets.encoders import Obs
from asyncrl.nets.policy import State
from asyncrl.runs.metrics import Report
from asyncrl.sampler.collect import Collector, Leaves, Turn
from asyncrl.sampler.pacing import PacedCollector
from asyncrl.sampler.pool import Pool
from asyncrl.train.backlog import Backlog, Move
from asyncrl.train.own_act import watched_act

LEAST_DEVICE_ROWS = 32


class Actor:
    """Acts for one agent. Each call of `act` costs one upload and one wait."""

    def __init__(self, agent: Algorithm, pool: Pool, action_space: Space | None = None) -> None:
        placement = agent.context.placement
        self.pool = pool
        self.device = agent.context.device
        self.version = 0  # The weights have had this many updates.
        # Each step of the last rollout was acted on with this version, and with this recurrent state.
        self.versions: np.ndarray = np.zeros(0, np.int64)
        self.states: State = None
        self._next_states: State = None
        self._agent = agent
        is_shown = any(replay.has_demonstrations for replay in agent.context.replays)  # They show where the reward is.
        self._search = None if is_shown else agent.context.search
        self._act = watched_act(agent)
        self._decoder = agent.policy.decoder
        self._state_size = agent.policy.state_size
        self._leaves = (action_space or pool.action_space).leaves
        self._has_turns = pool.traits.holds  # A move's outcome may come some steps later.
        # The indices of a discrete space that starts at 0 are the env's actions as they are.
        self._needs_decoding = len(self._leaves) > 1 or self._leaves[0].kind == "Box" or self._leaves[0].low.any()
        self._is_checked = False
        self._spare_slot = placement.slots  # The rows that only pad a batch belong to this one.
        self._is_new = np.ones(placement.slots + 1, bool)
        self._last: Move = {}  # Each slot's last move, by the slot's number.
        self._backlog = Backlog(self.device, placement.slots)

    def forget(self) -> None:
        self._backlog.drop_rollout()

    @cached_property
    def _twin(self) -> NativeAct | None:
        return None if self._has_turns else native_act(self._agent)

    def look_again(self) -> None:
        """Note that code of the user's may have changed the agent, as a callback or an update can."""
        vars(self).pop("_twin", None)

    def move(self, turn: Turn) -> Leaves:
        if twin := self._twin:
            obs = [host_copy(x) for x in turn.obs]
            noise = self._search.draw(turn.slots, obs) if self._search else None
            raw, log_probs, actions = twin(*obs, noise=noise)
            extras = {} if log_probs is None else {"/log_probs": log_probs}
            self._backlog.add({**extras, "actions": raw, **dict(enumerate(obs))}, turn, self.version)
            return [actions.astype(leaf.dtype, copy=False).reshape(-1, *leaf.shape) for leaf in self._leaves]
        return self._move_in_torch(turn)

    def _move_in_torch(self, turn: Turn) -> Leaves:
        device, count = self.device, len(turn.slots)
        if turn.times is not None and not device.is_host:
            turn = self._padded(turn)
        inputs = [*turn.obs, self._search.draw(turn.slots, turn.obs)] if self._search else turn.obs
        if self._state_size or self._has_turns:
            more = [turn.slots, turn.first]
            if turn.acting is not None:
                more.append(turn.acting | self._is_new[turn.slots])
                self._is_new[turn.slots] = False
            tensors = device.upload([*inputs, *more])
            obs = tensors[: len(inputs)]
            move, actions = device.call(self._move_or_wait, obs, *tensors[len(obs) :])
        else:
            obs = device.upload(inputs)
            move, actions = device.call(self._move, obs, None)
        self._backlog.add(move | dict(enumerate(obs[: len(turn.obs)])), turn, self.version)
        # The download waits behind the upload, so the ring's rows are free before the envs get their actions.
        pairs = zip(device.download(actions), self._leaves, strict=True)
        return [x.numpy()[:count].astype(leaf.dtype, copy=False).reshape(count, *leaf.shape) for x, leaf in pairs]

    def _padded(self, turn: Turn) -> Turn:
        """A device keeps a graph for each size of batch, so the sizes are few: all the slots, or a power of 2."""
        count = len(turn.slots)
        size = min(max(1 << (count - 1).bit_length(), LEAST_DEVICE_ROWS), self._spare_slot)
        rows = np.arange(size).clip(max=count - 1)
        padded = tree_map_only(np.ndarray, lambda x: x[rows], turn)
        padded.slots[count:] = self._spare_slot
        return padded

    def _choose(self, obs: Obs, state: State) -> tuple[Tensor, State, dict[str, Tensor]]:
        return self._act(obs, state)

    def _choose_with_noise(self, inputs: Obs, state: State) -> tuple[Tensor, State, dict[str, Tensor]]:
        """The search's noise travels behind the observation's leaves."""
        attributes = vars(self._agent.policy.distribution)
        attributes["noise"] = inputs[-1]
        try:
            return self._choose(inputs[:-1], state)
        finally:
            attributes["noise"] = None

    def _move(self, obs: Obs, state: State) -> tuple[Move, list[Tensor]]:
        result = (self._choose_with_noise if self._search else self._choose)(obs, state)
        if not self._is_checked:
            self._check(result, len(obs[0]))
            self._is_checked = True
        actions, next_state, extras = result
        move: Move = {f"/{name}": x for name, x in extras.items()}
        move["actions"] = actions
        if state is not None and next_state is not None:
            move |= {"state": state, "next_state": next_state}
        return move, self._decoder.forward(actions) if self._needs_decoding else [actions]

    def _move_or_wait(
        self, obs: Obs, slots: Tensor, first: Tensor, acting: Tensor | None = None
    ) -> tuple[Move, list[Tensor]]:
        """A slot that is not acting waits for its last move's outcome, and so repeats that move."""
        last, state = self._last, None
        if self._state_size:
            blank = not last
            state = first.new_zeros(len(first), self._state_size).float() if blank else last["next_state"][slots]
            state = state * ~first[:, None]
        move, actions = self._move(obs, state)
        for name in ("next_state",) if acting is None else move:
            x = move[name]
            if name not in last:
                last[name] = x.new_zeros(len(self._is_new), *x.shape[1:])
            if acting is not None:
                x = move[name] = torch.where(acting.view(-1, *[1] * (x.ndim - 1)), x, last[name][slots])
            last[name].index_copy_(0, slots, x)
        return move, actions

    def _check(self, result: object, rows: int) -> None:
        name = getattr(self._act, "__qualname__", "act")
        shape = rows, sum(leaf.size for leaf in self._leaves)
        if not (isinstance(result, tuple) and len(result) == 3 and isinstance(result[2], dict)):
            raise ValueError(f"{name} must return (actions, state, extras), where extras is a dict")
        actions, state, extras = result
        if not isinstance(actions, Tensor) or actions.shape != shape:
            raise ValueError(f"{name} must give a tensor of {shape} actions, got {getattr(actions, 'shape', '')}")
        if self._state_size and state is None:
            raise ValueError(f"{name} must return the next state, since the policy has a memory")
        for key, value in extras.items():
            if not isinstance(value, Tensor) or value.shape[:1] != (rows,):
                raise ValueError(f"{name}'s extras[{key!r}] must be a tensor with a row for each of {rows} envs")

    @torch.no_grad()
    def part_of(self, rollout: Rollout) -> Rollout:
        """Add to the envs' results the observations, actions and extras, which are on the device already."""
        shape = rollout.rewards.shape
        if self._search:
            self._search.note(rollout)
        with self.device.working():
            flat, versions = self._backlog.take(rollout)
        moves = {name: x.unflatten(0, shape) for name, x in flat.items()}
        self._is_checked = False
        self.look_again()
        self.versions, self.states = versions.reshape(shape), moves.get("state")
        self._next_states = moves.get("next_state")
        obs = [x for name, x in moves.items() if isinstance(name, int)]
        extras = {name[1:]: x for name, x in moves.items() if isinstance(name, str) and name.startswith("/")}
        return replace(rollout, obs=obs, actions=moves["actions"], extras=extras)

    @torch.no_grad()
    def on_device(self, rollout: Rollout) -> Batch:
        """Upload the rest of what `part_of` has just returned, and add the recurrent states."""
        ends = [np.concatenate(pair) for pair in zip(rollout.last_obs, rollout.final_obs, strict=True)]
        arrays = rollout.rewards, rollout.discounts, rollout.first, rollout.present, np.flatnonzero(rollout.truncated)
        with self.device.working():
            rewards, discounts, first, present, truncated, slots, versions, *end_obs = self.device.upload(
                [*arrays, rollout.slots, self.versions, *ends]
            )
            next_obs = rollout.next_obs and self.device.upload(rollout.next_obs)
            state = end_state = None
            if self.states is not None and self._next_states is not None:
                state = self.states[0]
                last = torch.where(present[-1, :, None], self._next_states[-1], self.states[-1])
                end_state = torch.cat([last, self._next_states.flatten(0, 1)[truncated]])
        flags = first, present if self.pool.can_be_absent else None
        end = Ends(end_obs, end_state, truncated)
        batch = Batch(rollout.obs, rollout.actions, rewards, discounts, *flags, state, rollout.extras, end)
        return batch._replace(next_obs=next_obs, slot_ids=slots, versions=versions)


class Table:
    """Collects rollouts: call `step` for each t from 0, and then `finish`. Here the only actor has every slot."""

    def __init__(
        self, collector: Collector | PacedCollector, actors: Mapping[str, Actor], device: Device = CPU
    ) -> None:
        self.collector = collector
        self.actors = actors
        self.device = device
        self.seconds = 0.0  # Choosing actions has taken this long,
        self.paused = 0.0  # and updates have paused for this long to `serve`.

    def step(self, t: int) -> None:
        """Choose the actions of step t, and send them to the envs. It does not wait for the envs to take them."""
        with self.device.working(), torch.set_grad_enabled(False):
            self.collector.step(t, self._timed_move)

    def serve(self) -> None:
        """Act for the envs that are ready, where they go at their own pace."""
        if isinstance(self.collector, PacedCollector):
            start = time.perf_counter()
            with torch.set_grad_enabled(False):
                self.collector.serve(self._timed_move)
            self.paused += time.perf_counter() - start

    def _timed_move(self, turn: Turn) -> Leaves:
        start = time.perf_counter()
        actions = self._move(turn)
        self.seconds += time.perf_counter() - start
        return actions

    def _move(self, turn: Turn) -> Leaves:
        return self.actors[""].move(turn)

    def finish(self) -> Rollout:
        """Return the envs' results for every slot, with no observations and no actions."""
        return self.collector.finish([], None, {})

    def after_rollout(self, steps: int) -> None:
        """A game with teams updates its ratings and snapshots here."""

    def scored(self, report: Report) -> Report:
        return report
