"""Acting: from the ring to `Algorithm.act` and back, keeping on the device what the learner will need."""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from asyncrl.algos.algorithm import Algorithm
from asyncrl.core.rollout import Rollout
from asyncrl.core.spaces import Space
from asyncrl.devices.device import CPU, Device
from asyncrl.learning.batch import Batch, Ends
from asyncrl.nets.encoders import Obs
from asyncrl.nets.policy import State
from asyncrl.runs.metrics import Report
from asyncrl.sampler.collect import Collector, Leaves, Turn
from asyncrl.train.own_act import watched_act

# The [N, ...] tensors of one call of `act`: "actions", each of the extras as "/NAME", and "state" and "next_state".
Move: TypeAlias = dict[str, Tensor]


class Actor:
    """Acts for one agent. Each call of `act` costs one upload and one wait."""

    def __init__(self, agent: Algorithm, collector: Collector, action_space: Space | None = None) -> None:
        self.collector = collector
        self.device = agent.context.device
        self.states: State = None  # The recurrent state before each step of the last rollout, [T, B, ...].
        self._next_states: State = None
        self._act = watched_act(agent)
        self._decoder = agent.policy.decoder
        self._state_size = agent.policy.state_size
        self._leaves = (action_space or collector.pool.action_space).leaves
        self._has_turns = collector.pool.traits.holds  # A move's outcome may come some steps later.
        # The indices of a discrete space that starts at 0 are the env's actions as they are.
        self._needs_decoding = len(self._leaves) > 1 or self._leaves[0].kind == "Box" or self._leaves[0].low.any()
        self._obs: list[Obs] = []
        self._moves: list[Move] = []
        self._is_new = np.ones(agent.context.placement.slots, bool)
        self._last: Move = {}  # Each slot's last move, by the slot's number.

    def forget(self) -> None:
        self._obs.clear()
        self._moves.clear()

    def move(self, turn: Turn) -> Leaves:
        device = self.device
        if not (self._state_size or self._has_turns):
            obs = device.upload(turn.obs)
            move, actions = device.call(self._move, obs, None)
        else:
            acting = [] if turn.acting is None else [turn.acting | self._is_new[turn.slots]]
            self._is_new[turn.slots] = False
            tensors = device.upload([*turn.obs, turn.slots, turn.first, *acting])
            obs = tensors[: len(turn.obs)]
            move, actions = device.call(self._move_or_wait, obs, *tensors[len(obs) :])
        self._obs.append(obs)
        self._moves.append(move)
        # The download waits behind the upload, so the ring's rows are free before the envs get their actions.
        pairs = zip(device.download(actions), self._leaves, strict=True)
        return [x.numpy().astype(leaf.dtype, copy=False).reshape(len(x), *leaf.shape) for x, leaf in pairs]

    def _choose(self, obs: Obs, state: State) -> tuple[Tensor, State, dict[str, Tensor]]:
        return self._act(obs, state)

    def _move(self, obs: Obs, state: State) -> tuple[Move, list[Tensor]]:
        result = self._choose(obs, state)
        if not self._moves:
            self._check(result, len(obs[0]))
        actions, next_state, extras = result
        move = {"actions": actions} | {f"/{name}": x for name, x in extras.items()}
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
        for name in ["next_state"] if acting is None else move:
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
            raise ValueError(f"{name} must return the next state, since lstm is set")
        for key, value in extras.items():
            if not isinstance(value, Tensor) or value.shape[:1] != (rows,):
                raise ValueError(f"{name}'s extras[{key!r}] must be a tensor with a row for each of {rows} envs")

    @torch.no_grad()
    def part_of(self, rollout: Rollout) -> Rollout:
        """Add to the envs' results the observations, actions and extras, which are on the device already."""
        shape = rollout.rewards.shape  # Within a step, the turns came in the order of their columns.
        with self.device.working():
            obs = [torch.cat(leaf).unflatten(0, shape) for leaf in zip(*self._obs, strict=True)]
            moves = {name: torch.cat([x[name] for x in self._moves]).unflatten(0, shape) for name in self._moves[0]}
        self.forget()
        self.states, self._next_states = moves.get("state"), moves.get("next_state")
        extras = {name[1:]: x for name, x in moves.items() if name.startswith("/")}
        return replace(rollout, obs=obs, actions=moves["actions"], extras=extras)

    @torch.no_grad()
    def on_device(self, rollout: Rollout) -> Batch:
        """Upload the rest of what `part_of` has just returned, and add the recurrent states."""
        ends = [np.concatenate(pair) for pair in zip(rollout.last_obs, rollout.final_obs, strict=True)]
        arrays = rollout.rewards, rollout.discounts, rollout.first, rollout.present, np.flatnonzero(rollout.truncated)
        with self.device.working():
            rewards, discounts, first, present, truncated, slots, *end_obs = self.device.upload(
                [*arrays, rollout.slots, *ends]
            )
            next_obs = rollout.next_obs and self.device.upload(rollout.next_obs)
            state = end_state = None
            if self.states is not None and self._next_states is not None:
                state = self.states[0]
                last = torch.where(present[-1, :, None], self._next_states[-1], self.states[-1])
                end_state = torch.cat([last, self._next_states.flatten(0, 1)[truncated]])
        flags = first, present if self.collector.pool.can_be_absent else None
        end = Ends(end_obs, end_state, truncated)
        batch = Batch(rollout.obs, rollout.actions, rewards, discounts, *flags, state, rollout.extras, end)
        return batch._replace(next_obs=next_obs, slot_ids=slots)


class Table:
    """Collects rollouts: call `step` for each t from 0, and then `finish`. Here the only actor has every slot."""

    def __init__(self, collector: Collector, actors: Mapping[str, Actor], device: Device = CPU) -> None:
        self.collector = collector
        self.actors = actors
        self.device = device
        self.seconds = 0.0  # Choosing actions has taken this long.

    def step(self, t: int) -> None:
        """Choose the actions of step t, and send them to the envs. It does not wait for the envs to take them."""
        with self.device.working(), torch.set_grad_enabled(False):
            self.collector.step(t, self._timed_move)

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
