"""Players that do not learn: a frozen policy, legal moves at random, or a user's function."""

import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
import torch
from gymnasium.vector.utils import batch_space

from asyncrl.core.checks import conform
from asyncrl.devices.device import CPU, Device
from asyncrl.nets.copies import copy_of
from asyncrl.nets.native import use_kernel
from asyncrl.nets.policy import Policy
from asyncrl.runs.folder import PathLike, read_run
from asyncrl.runs.teams import one_policy
from asyncrl.sampler.backends.roles import Role
from asyncrl.sampler.collect import Leaves
from asyncrl.train import user_code
from asyncrl.train.envs import space_difference
from asyncrl.train.saving import saved_policy

PlayerLike: TypeAlias = PathLike | Policy | Callable[..., Any]


class Player(Protocol):
    def move(self, obs: Leaves, slots: np.ndarray, first: np.ndarray) -> Leaves:
        """Return the actions' leaves for the `slots` that are to move. `first` marks an episode's first move."""


class PolicyPlayer:
    """It plays `policy` itself, and keeps its memory's state for each slot."""

    def __init__(self, policy: Policy, deterministic: bool | None, device: Device = CPU) -> None:
        self.policy = policy
        self.deterministic = deterministic
        self.device = device
        self._states: dict[int, torch.Tensor] = {}

    def move(self, obs: Leaves, slots: np.ndarray, first: np.ndarray) -> Leaves:
        policy, device, state = self.policy, self.device, None
        if policy.state_size:
            blank = torch.zeros(policy.state_size, device=device.place)
            pairs = zip(slots.tolist(), first, strict=True)
            state = torch.stack([blank if begins else self._states.get(slot, blank) for slot, begins in pairs])
        outputs, state = policy.predict(device.upload(obs), state)
        if state is not None:
            self._states.update(zip(slots.tolist(), state, strict=True))
        raw = policy.distribution.play(outputs, self.deterministic)
        return [x.numpy() for x in device.download(policy.decoder.forward(raw))]


def frozen(policy: Policy, device: Device, native: bool) -> Policy:
    """Return a copy that shares nothing with the policy."""
    with device.working():
        copy = copy_of(policy).requires_grad_(False).eval().to(device.place)
    use_kernel(copy, native and device.is_host)
    return copy


class RandomPlayer:
    """Each discrete choice is uniform over the legal ones, and a Box is sampled as gymnasium samples it."""

    def __init__(self, role: Role, seed: int) -> None:
        self.leaves = role.layout().actions.leaves
        self.split = role.layout().actions.split
        self.masked = bool(role.mask)
        self.space = batch_space(role.action_space, 1)  # This is a copy, so the env's own generator is left alone.
        self.generator = np.random.default_rng([seed, 1])  # The seed alone would repeat the draws of an env.
        self.space.seed(int(self.generator.integers(2**31)))

    def move(self, obs: Leaves, slots: np.ndarray, first: np.ndarray) -> Leaves:
        actions, start = [], 0
        for index, leaf in enumerate(self.leaves):
            if leaf.kind == "Box":
                actions.append(np.concatenate([self.split(self.space.sample(), "action")[index] for _ in slots]))
                continue
            choices = []
            for count in leaf.counts():
                legal = obs[-1][:, start : start + count] != 0 if self.masked else True
                choices.append(np.where(legal, self.generator.random((len(slots), count)), -1).argmax(1))
                start += count
            actions.append(np.stack(choices, 1).reshape(-1, *leaf.shape) + leaf.low)
        return actions


class FunctionPlayer:
    """Calls `function(obs)` for each move, or `function(obs, mask)` if it needs two arguments."""

    def __init__(self, function: Callable[..., Any], role: Role, team: str) -> None:
        self.function = function
        self.layout = role.layout()
        self.masked = bool(role.mask)
        self.name = f"the action of {team}'s player"
        try:
            inspect.signature(function).bind(None)
            self.takes_mask = False
        except TypeError:
            self.takes_mask = True

    def move(self, obs: Leaves, slots: np.ndarray, first: np.ndarray) -> Leaves:
        moves = [self._move([x[row] for x in obs]) for row in range(len(slots))]
        return [np.stack(leaf) for leaf in zip(*moves, strict=True)]

    def _move(self, obs: Leaves) -> Leaves:
        layout = self.layout
        mask = obs[-1] != 0 if self.masked else None
        action = self.function(layout.obs.nest(obs), *([mask] if self.takes_mask else []))
        parts = zip(layout.actions.leaves, layout.actions.split(action, self.name), strict=True)
        leaves = {leaf: conform(self.name + leaf.label, x, leaf.shape, leaf.dtype) for leaf, x in parts}
        if not all(((leaf.low <= x) & (x <= leaf.high)).all() for leaf, x in leaves.items()):
            raise ValueError(f"{self.name}, {action!r:.80}, is outside the action space")
        if mask is not None:
            chosen = np.concatenate([np.ravel(x - leaf.low) for leaf, x in leaves.items() if leaf.kind != "Box"])
            if not mask[np.cumsum(layout.choices) - layout.choices + chosen].all():
                raise ValueError(f"{self.name}, {action!r:.80}, is ruled out by the action mask")
        return list(leaves.values())


def _is_function(name: str) -> bool:
    return ":" in name and not os.path.exists(name.partition("@")[0])


def name_of_player(player: PlayerLike) -> str:
    """Return a name that finds the player again from any folder, or "" if it has none."""
    if not isinstance(player, str | os.PathLike):
        return user_code.name_of(player)
    name = os.fspath(player)
    return name if player == "random" else user_code.name_of(name) if _is_function(name) else os.path.abspath(name)


def remembered_players(stored: dict[str, str], given: dict[str, PlayerLike]) -> dict[str, PlayerLike]:
    """Lay the `given` players over a checkpoint's."""
    for team, name in stored.items():
        if team not in given and not name:
            raise ValueError(f"this run's player for {team} was made in Python: pass it again in players=")
    return stored | given


def loaded(player: PlayerLike, team: str, agent: str, role: Role) -> PlayerLike:
    """Return "random", a function or a policy. A run gives the policy that played `agent`, or its only one."""
    if isinstance(player, str) and player == "random":
        return player
    if isinstance(player, str) and _is_function(player):
        player = user_code.load(player)
    if isinstance(player, str | os.PathLike):
        if not Path(os.fspath(player).partition("@")[0]).exists() and not Path(player).exists():
            raise ValueError(
                f"a player is random, a run folder, a checkpoint or FILE.py:function; there is no {player}"
            )
        player = saved_policy(one_policy(read_run(player, "latest"), agent), None, None)
    if isinstance(player, Policy):
        layout = role.layout()
        spaces = player.encoder.space, player.action_space
        if difference := space_difference((layout.obs, layout.actions), spaces, exact=True):
            raise ValueError(f"{team} cannot be played by that policy: {difference}")
    elif not callable(player):
        raise ValueError(f"a player is random, a run folder, a checkpoint, a policy or a function; got {player!r:.80}")
    return player


def player_for(
    player: PlayerLike, team: str, role: Role, seed: int, deterministic: bool | None, device: Device = CPU
) -> Player:
    """`player` is what `loaded` has returned."""
    if isinstance(player, Policy):
        return PolicyPlayer(frozen(player, device, native=False), deterministic, device)
    return FunctionPlayer(player, role, team) if callable(player) else RandomPlayer(role, seed)
