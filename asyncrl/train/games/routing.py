"""Routing each step's slots to their policies and players, and each rollout's columns to the team that learns."""

import inspect
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from asyncrl.algos.algorithm import Algorithm
from asyncrl.core.rollout import Rollout
from asyncrl.devices.device import CPU, Device
from asyncrl.learning.batch import Batch, Slots
from asyncrl.nets.encoders import Obs
from asyncrl.nets.policy import State
from asyncrl.sampler.backends.roles import Role
from asyncrl.sampler.collect import Collector, GameResult, Leaves
from asyncrl.sampler.layout import blank
from asyncrl.train.actor import Actor
from asyncrl.train.agent import sight_of, watched_act
from asyncrl.train.games.players import Player


class Seats:
    """These are the slots of one policy or player. `chosen` has a flag for each agent of each game."""

    def __init__(self, collector: Collector, chosen: np.ndarray, role: Role) -> None:
        pool = collector.pool
        self.role = role
        column_of = np.arange(pool.size) + (collector.columns - pool.starts[:-1]).repeat(np.diff(pool.starts))
        self.slot_at = np.argsort(column_of)  # by column
        self.columns = np.flatnonzero(chosen.ravel()[self.slot_at])
        # For each group of envs, these are its rows that are among the seats, and their slots.
        self.rows = [np.flatnonzero(chosen.ravel()[self.slot_at[group.columns]]) for group in collector.groups]
        self.slots = [self.slot_at[each.columns][rows] for each, rows in zip(collector.groups, self.rows, strict=True)]


class TeamActor(Actor):
    """Acts for one team that learns, whose rollouts have only its own columns.

    What an algorithm `sees` of its slots travels as further leaves of the observation, until it reaches the algorithm.
    """

    def __init__(self, agent: Algorithm, collector: Collector, seats: Seats) -> None:
        self.seats = seats
        self._gamma = np.float32(agent.context.rewards.gamma)
        self._more = {"obs": 0, "slots": 2, "state": 3}[sight_of(type(agent))]
        self._own_act = watched_act(agent)
        self._takes_slots = len(inspect.signature(agent.act).parameters) > 2
        act = self._act_on_slots if self._more else self._own_act
        super().__init__(act, agent.policy, collector, agent.context.device, seats.role.layout().actions)

    def _parted(self, leaves: Obs) -> tuple[Obs, Slots]:
        return leaves[: -self._more], Slots(*leaves[-self._more :])

    def _act_on_slots(self, leaves: Obs, state: State) -> tuple[Tensor, State, dict[str, Tensor]]:
        obs, slots = self._parted(leaves)
        return self._own_act(obs, state, *([slots] if self._takes_slots else []))

    def _inputs(self, ring: Leaves, rows: np.ndarray, slots: np.ndarray) -> Leaves:
        obs = [x[rows] for x in ring[self.seats.role.obs]]
        if not self._more:
            return obs
        games, agents = np.divmod(slots, self.collector.pool.traits.agents)
        return [*obs, agents, games, *([ring[-1][rows]] if self._more == 3 else [])]

    def move(self, group: int, ring: Leaves, first: np.ndarray, acting: np.ndarray | None) -> Leaves:
        rows = self.seats.rows[group]
        obs = self._inputs(ring, rows, self.seats.slots[group])
        return self._infer(group, obs, first[rows], None if acting is None else acting[rows])

    def part_of(self, whole: Rollout) -> Rollout:
        columns, slot_at = self.seats.columns, self.seats.slot_at
        obs, actions, extras = self.recorded()
        cut_columns = whole.truncated.nonzero()[1]
        cut = np.flatnonzero(np.isin(cut_columns, columns))
        terminated = whole.terminated.take(columns, 1)
        return Rollout(
            obs=obs,
            actions=actions,
            rewards=whole.rewards.take(columns, 1),
            discounts=self._gamma * ~terminated,
            terminated=terminated,
            truncated=whole.truncated.take(columns, 1),
            first=whole.first.take(columns, 1),
            last_obs=self._inputs(whole.last_obs, columns, slot_at[columns]),
            final_obs=self._inputs(whole.final_obs, cut, slot_at[cut_columns[cut]]),
            extras=extras,
            present=whole.present.take(columns, 1),
            next_obs=whole.next_obs and [x.take(columns, 1) for x in whole.next_obs[self.seats.role.obs]],
        )

    def on_device(self, rollout: Rollout) -> Batch:
        batch = super().on_device(rollout)
        if not self._more:
            return batch
        assert batch.ends
        (obs, slots), (end_obs, end_slots) = self._parted(batch.obs), self._parted(batch.ends.obs)
        return batch._replace(obs=obs, ends=batch.ends._replace(obs=end_obs), slots=slots, end_slots=end_slots)


class Table:
    """Collects rollouts as an `Actor` does. `on_game` gets each result before that env's next game has a move."""

    def __init__(
        self,
        collector: Collector,
        actors: Sequence[TeamActor],
        players: Sequence[tuple[Seats, Player]],
        on_game: Callable[[GameResult], object],
        device: Device = CPU,
    ) -> None:
        self.collector = collector
        self.actors = actors
        self.players = players
        self.on_game = on_game
        self.device = device
        self.seconds = 0.0  # The players have taken this long.
        leaves = collector.pool.action_space.leaves
        self._actions = [[blank(leaf, len(group.obs[0])) for leaf in leaves] for group in collector.groups]
        self._told = 0

    def step(self, t: int) -> None:
        collector = self.collector
        if t == 0:
            collector.begin()
            self._told = 0
            for actor in self.actors:
                actor.forget()
        with self.device.working(), torch.no_grad():
            for index, group in enumerate(collector.groups):
                first, acting = collector.observe(t, group)
                collector.read_games()
                self._tell()
                for actor in self.actors:
                    if len(rows := actor.seats.rows[index]):
                        self._put(index, actor.seats.role, rows, actor.move(index, group.obs, first, acting))
                start = time.perf_counter()
                for seats, player in self.players:
                    moving = slice(None) if acting is None else acting[seats.rows[index]]
                    if len(rows := seats.rows[index][moving]):
                        obs = [x[rows] for x in group.obs[seats.role.obs]]
                        self._put(index, seats.role, rows, player.move(obs, seats.slots[index][moving], first[rows]))
                self.seconds += time.perf_counter() - start
                collector.submit(group, self._actions[index])

    def _put(self, group: int, role: Role, rows: np.ndarray, actions: Leaves) -> None:
        for into, leaf in zip(self._actions[group][role.actions], actions, strict=True):
            into[rows] = leaf

    def _tell(self) -> None:
        for result in self.collector.games[self._told :]:
            self.on_game(result)
        self._told = len(self.collector.games)

    def finish(self) -> Rollout:
        """Returns the envs' results for every slot, with no observations and no actions."""
        rollout = self.collector.finish([], None, {})
        self._tell()
        return rollout
