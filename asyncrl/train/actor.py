"""Acting: from the ring to `Algorithm.act` and back, keeping on the device what the learner will need."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from asyncrl.core.rollout import Rollout
from asyncrl.core.spaces import Space
from asyncrl.devices.device import Device
from asyncrl.learning.batch import Batch, Ends
from asyncrl.nets.encoders import Obs
from asyncrl.nets.policy import Policy, State
from asyncrl.sampler.collect import Collector, Leaves

Act = Callable[..., tuple[Tensor, State, dict[str, Tensor]]]


class Move(NamedTuple):
    """`act` gave these for one group of slots. Each tensor is [N, ...]."""

    actions: Tensor
    extras: dict[str, Tensor]
    state: State
    next_state: State


class Actor:
    """Collects rollouts: call `step` for each t from 0, and then `finish`. Each `act` costs one upload and one wait."""

    def __init__(
        self, act: Act, policy: Policy, collector: Collector, device: Device, action_space: Space | None = None
    ) -> None:
        self.collector = collector
        self.device = device
        self.seconds = 0.0
        self._act = act
        self._decoder = policy.decoder
        self._state_size = policy.state_size
        self._leaves = (action_space or collector.pool.action_space).leaves
        self._has_turns = collector.pool.traits.holds  # A move's outcome may come some steps later.
        # The indices of a discrete space that starts at 0 are the env's actions as they are.
        self._needs_decoding = len(self._leaves) > 1 or self._leaves[0].kind == "Box" or self._leaves[0].low.any()
        self._obs: list[Obs] = []
        self._moves: list[Move] = []
        self._last_moves: list[Move | None] = [None] * len(collector.groups)

    def step(self, t: int) -> None:
        """Chooses the actions of step t, and sends them to the envs. It does not wait for the envs to take them."""
        collector = self.collector
        if t == 0:
            collector.begin()
            self.forget()
        with self.device.working(), torch.set_grad_enabled(False):
            for index, group in enumerate(collector.groups):
                first, acting = collector.observe(t, group)
                collector.submit(group, self._infer(index, group.obs, first, acting))

    def forget(self) -> None:
        self._obs.clear()
        self._moves.clear()

    def _infer(self, group: int, views: Leaves, first: np.ndarray, acting: np.ndarray | None) -> Leaves:
        start, device = time.perf_counter(), self.device
        if not (self._state_size or self._has_turns):
            obs = device.upload(views)
            move, actions = device.call(self._move, obs, None)
        else:
            *obs, starts, moving = device.upload([*views, first, np.ones_like(first) if acting is None else acting])
            move, actions = device.call(self._move_or_wait, obs, starts, moving, self._last_moves[group])
            self._last_moves[group] = move
        self._obs.append(obs)
        self._moves.append(move)
        # The download waits behind the upload, so the ring's rows are free before the envs get their actions.
        pairs = zip(device.download(actions), self._leaves, strict=True)
        leaves = [x.numpy().astype(leaf.dtype, copy=False).reshape(-1, *leaf.shape) for x, leaf in pairs]
        self.seconds += time.perf_counter() - start
        return leaves

    def _move(self, obs: Obs, state: State) -> tuple[Move, list[Tensor]]:
        result = self._act(obs, state)
        if not self._moves:
            self._check(result, len(obs[0]))
        actions, next_state, extras = result
        move = Move(actions, dict(extras), state, None if state is None else next_state)
        return move, self._decoder.forward(actions) if self._needs_decoding else [actions]

    def _move_or_wait(self, obs: Obs, first: Tensor, acting: Tensor, last: Move | None) -> tuple[Move, list[Tensor]]:
        """A slot that is not acting waits for its last move's outcome, and so repeats that move."""

        def newest(new: Tensor | None, old: Tensor) -> Tensor | None:
            return new if new is None else torch.where(acting.view(-1, *[1] * (new.ndim - 1)), new, old)

        state = None
        if self._state_size:
            state = last.next_state if last else None
            state = first.new_zeros(len(first), self._state_size).float() if state is None else state * ~first[:, None]
        move, actions = self._move(obs, state)
        return move if last is None else tree_map(newest, move, last), actions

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

    def _joined(self, parts: Sequence[Tensor]) -> Tensor:
        """Within a step, the groups came in the order of their columns."""
        return torch.cat(list(parts)).unflatten(0, (self.collector.length, -1))

    def finish(self) -> Rollout:
        """Returns the rollout. Its observations, actions and extras are the tensors that are on the device already."""
        return self.collector.finish(*self.recorded())

    @torch.no_grad()
    def recorded(self) -> tuple[Obs, Tensor, dict[str, Tensor]]:
        moves = self._moves
        with self.device.working():
            obs = [self._joined(leaf) for leaf in zip(*self._obs, strict=True)]
            actions = self._joined([move.actions for move in moves])
            extras = {name: self._joined([move.extras[name] for move in moves]) for name in moves[0].extras}
        self._obs.clear()
        return obs, actions, extras

    def states(self) -> State:
        """Returns the LSTM's [T, B, ...] state before each step of the rollout that has just finished."""
        return (
            self._joined([move.state for move in self._moves if move.state is not None]) if self._state_size else None
        )

    @torch.no_grad()
    def on_device(self, rollout: Rollout) -> Batch:
        """Uploads the rest of the rollout that has just finished, and adds the LSTM's states."""
        ends = [np.concatenate(pair) for pair in zip(rollout.last_obs, rollout.final_obs, strict=True)]
        arrays = rollout.rewards, rollout.discounts, rollout.first, rollout.present, np.flatnonzero(rollout.truncated)
        with self.device.working():
            rewards, discounts, first, present, truncated, *end_obs = self.device.upload([*arrays, *ends])
            next_obs = rollout.next_obs and self.device.upload(rollout.next_obs)
            state = end_state = None
            if self._state_size:
                _, _, before, after = zip(*self._moves, strict=True)
                states, next_states = self._joined(before), self._joined(after)
                state = states[0]
                last = torch.where(present[-1, :, None], next_states[-1], states[-1])
                end_state = torch.cat([last, next_states.flatten(0, 1)[truncated]])
        flags = first, present if self.collector.pool.can_be_absent else None
        end = Ends(end_obs, end_state, truncated)
        batch = Batch(rollout.obs, rollout.actions, rewards, discounts, *flags, state, rollout.extras, end)
        return batch._replace(next_obs=next_obs)
