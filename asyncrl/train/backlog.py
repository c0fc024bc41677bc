"""The moves that an actor has made, from the moment of acting until a rollout takes them."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from asyncrl.core.rollout import Rollout
from asyncrl.devices.device import Device
from asyncrl.sampler.collect import Turn

# The [N, ...] tensors of one call of `act`: "actions", each of the extras as "/NAME", "state" and "next_state", and
# the observation's leaves by number.
Move: TypeAlias = dict[str | int, Tensor]


class Backlog:
    """Adding a move only notes it, since envs are waiting then. A row whose slot is `slots` only pads its batch."""

    def __init__(self, device: Device, slots: int) -> None:
        self._device = device
        self._spare_slot = slots
        self._moves: list[Mapping[Any, Any]] = []
        self._versions: list[int] = []
        self._turns: list[tuple[np.ndarray, np.ndarray]] = []  # Slots and times, where envs go at their own pace.
        # The last rollout has left these rows, which have these keys and versions.
        self._left: list[Move] = []
        self._left_keys = self._left_versions = np.zeros(0, np.int64)

    def add(self, move: Mapping[Any, Any], turn: Turn, version: int) -> None:
        """`move` is a `Move`, or one with numpy's arrays for its tensors."""
        self._moves.append(move)
        self._versions.append(version)
        if turn.times is not None:
            self._turns.append((turn.slots, turn.times))

    def drop_rollout(self) -> None:
        """Forget the rollout under way. At the envs' own pace its finished columns still count."""
        if not self._turns:
            self._moves, self._versions = [], []

    def take(self, rollout: Rollout) -> tuple[Move, np.ndarray]:
        """Return the rollout's T·B rows, and the version of each."""
        moves = [*self._left, *self._moves]
        rows = {name: _joined([move[name] for move in moves]) for name in moves[0]}
        versions = np.array(self._versions, np.int64).repeat([len(move["actions"]) for move in self._moves])
        turns, self._moves, self._versions, self._turns = self._turns, [], [], []
        if rollout.times is None:  # Within a step, the turns came in the order of their columns.
            return rows, versions

        stride = self._spare_slot + 1
        keys = np.concatenate([self._left_keys, *(times * stride + slots for slots, times in turns)])
        versions = np.concatenate([self._left_versions, versions])
        known, from_end = np.unique(keys[::-1], return_index=True)  # A column that was dropped has been filled again.
        wanted = known.searchsorted((rollout.times * stride + rollout.slots).ravel())
        is_left = known % stride != self._spare_slot
        is_left[wanted] = False
        taken, left = (len(keys) - 1 - from_end[each] for each in (wanted, is_left))
        self._left_keys, self._left_versions = keys[left], versions[left]
        parts = [{name: x.index_select(0, at) for name, x in rows.items()} for at in self._device.upload([taken, left])]
        self._left = parts[1:]
        return parts[0], versions[taken]


def _joined(parts: list[Any]) -> Tensor:
    return torch.from_numpy(np.concatenate(parts)) if np.ndarray in map(type, parts) else torch.cat(parts)
