"""Acting: from the ring to `Algorithm.act` and back, keeping on the device what the learner will need."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from asyncrl.algos.algorithm import Algorithm
from asyncrl.nets.encoders import Obs
from asyncrl.nets.policy import State
from asyncrl.train.backends.cpu import Device

# What `act` gave for some slots, each [N, ...]: its extras by name, and these, which no name can clash with.
Record = dict[str, Tensor]
ACTIONS, STATE, NEXT_STATE = " actions", " state", " next state"


class Acted(NamedTuple):
    """A whole rollout's, each [T, B, ...]."""

    obs: Obs
    record: Record
    version: float  # the mean of the updates made before each action
    oldest: int
    follows: bool  # no steps were dropped between the last rollout and this one


def per_row(flags: Tensor, like: Tensor) -> Tensor:
    return flags.view(-1, *[1] * (like.ndim - 1))


class Actor:
    """A collector's `act`: one upload and one wait for each call. The learner keeps `version` up to date."""

    def __init__(self, algorithm: Algorithm, device: Device) -> None:
        self.algorithm = algorithm
        self.device = device
        self.decoder = algorithm.policy.decoder
        self.state_size = algorithm.policy.state_size
        self.dtypes = [leaf.dtype for leaf in algorithm.policy.action_space.leaves]
        self.version = 0
        self.seconds = 0.0
        self._calls: list[tuple[Obs, Record, int]] = []
        self._previous: dict[int, Record] = {}  # by a group's first column
        self._follows = False

    def __call__(
        self, views: list[np.ndarray], columns: slice, first: np.ndarray, acting: np.ndarray | None, t: int
    ) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
        start, device = time.perf_counter(), self.device
        if t == 0 and columns.start == 0 and self._calls:  # a worker was replaced, and the rollout starts again
            self._calls.clear()
            self._follows = False
        with device.working(), torch.set_grad_enabled(False):
            if acting is None and not self.state_size:
                obs = device.upload(views)
                record, actions = device.call(self._act, obs, None)
            else:
                *obs, starts, moves = device.upload([*views, first, np.ones_like(first) if acting is None else acting])
                record, actions = device.call(self._carry_on, obs, starts, moves, self._previous.get(columns.start))
                self._previous[columns.start] = record
            # The download waits behind the upload, so the ring's rows are free before the envs get their actions.
            on_host = device.download(actions)
        self._calls.append((obs, record, self.version))
        leaves = [x.numpy().astype(dtype, copy=False) for x, dtype in zip(on_host, self.dtypes, strict=True)]
        self.seconds += time.perf_counter() - start
        return leaves, {}

    def _act(self, obs: Obs, state: State) -> tuple[Record, list[Tensor]]:
        result = self.algorithm.act(obs, state)
        if not self._calls:
            self._check(result, len(obs[0]))
        actions, next_state, extras = result
        record = {**extras, ACTIONS: actions}
        if state is not None and next_state is not None:
            record |= {STATE: state, NEXT_STATE: next_state}
        return record, self.decoder.forward(actions)

    def _carry_on(
        self, obs: Obs, first: Tensor, acting: Tensor, previous: Record | None
    ) -> tuple[Record, list[Tensor]]:
        """A slot that is not acting waits for its last move's outcome, and so repeats that move's record."""
        state = None
        if self.state_size:
            state = previous[NEXT_STATE] if previous else first.new_zeros(len(first), self.state_size).float()
            state = state * ~first[:, None]
        record, actions = self._act(obs, state)
        if previous:
            record = {name: torch.where(per_row(acting, x), x, previous[name]) for name, x in record.items()}
        return record, actions

    def _check(self, result: object, rows: int) -> None:
        name, shape = type(self.algorithm).__name__, (rows, self.algorithm.context.action_size)
        if not (isinstance(result, tuple) and len(result) == 3 and isinstance(result[2], dict)):
            raise ValueError(f"{name}.act must return (actions, state, extras), where extras is a dict")
        actions, state, extras = result
        if not isinstance(actions, Tensor) or actions.shape != shape:
            raise ValueError(f"{name}.act must give a tensor of {shape} actions, got {getattr(actions, 'shape', '')}")
        if self.state_size and state is None:
            raise ValueError(f"{name}.act must return the next state, since lstm is set")
        for key, value in extras.items():
            if not isinstance(value, Tensor) or value.shape[:1] != (rows,):
                raise ValueError(f"{name}.act's extras[{key!r}] must be a tensor with a row for each of {rows} envs")

    def finish(self, length: int) -> Acted:
        """Hands over the rollout. Within a step the groups came in the order of their columns."""

        def joined(parts: Sequence[Tensor]) -> Tensor:
            return torch.cat(list(parts)).unflatten(0, (length, -1))

        obs, records, versions = zip(*self._calls, strict=True)
        record = {name: joined([each[name] for each in records]) for name in records[0]}
        leaves = [joined(leaf) for leaf in zip(*obs, strict=True)]
        acted = Acted(leaves, record, sum(versions) / len(versions), versions[0], self._follows)
        self._calls, self._follows = [], True
        return acted
