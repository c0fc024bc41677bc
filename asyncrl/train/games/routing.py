"""Routing each step's slots to their policies and players, and each rollout's columns to the team that learns."""

import inspect
from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from asyncrl.algos.algorithm import Algorithm
from asyncrl.core.rollout import Rollout
from asyncrl.devices.device import CPU, Device
from asyncrl.learning.batch import Batch, Slots
from asyncrl.nets.encoders import Obs
from asyncrl.nets.policy import State
from asyncrl.sampler.backends.roles import Role
from asyncrl.sampler.collect import Collector, GameResult, Leaves, Turn
from asyncrl.sampler.layout import blank
from asyncrl.sampler.pacing import PacedCollector
from asyncrl.sampler.pool import Pool
from asyncrl.train.actor import Actor, Table
from asyncrl.train.agent import sight_of
from asyncrl.train.games.players import Player


class Seats:
    """The slots of one policy or player. `chosen` has a flag for each agent of each game."""

    def __init__(self, chosen: np.ndarray, role: Role) -> None:
        self.role = role
        self.chosen = chosen.ravel()
        self.numbers = self.chosen.cumsum() - 1  # Each chosen slot has this number among the seats.

    def among(self, slots: np.ndarray) -> np.ndarray:
        return np.flatnonzero(self.chosen[slots])


class TeamActor(Actor):
    """Acts for one team that learns, whose slots are numbered from 0, and whose rollouts have only its own columns.

    What an algorithm `sees` of its slots travels as further leaves of the observation, until it reaches the algorithm.
    """

    def __init__(self, agent: Algorithm, pool: Pool, seats: Seats, first_game: int) -> None:
        super().__init__(agent, pool, seats.role.layout().actions)
        self.seats = seats
        self._first_game = first_game
        self._gamma = np.float32(agent.context.rewards.gamma)
        self._more = {"obs": 0, "slots": 2, "state": 3}[sight_of(type(agent))]
        self._takes_slots = len(inspect.signature(agent.act).parameters) > 2

    def move(self, turn: Turn) -> Leaves:
        return self._move_in_torch(turn) if self._more else super().move(turn)

    def _parted(self, leaves: Obs) -> tuple[Obs, Slots]:
        return leaves[: -self._more], Slots(*leaves[-self._more :])

    def _choose(self, obs: Obs, state: State) -> tuple[Tensor, State, dict[str, Tensor]]:
        if not self._more:
            return self._act(obs, state)
        obs, slots = self._parted(obs)
        return self._act(obs, state, *([slots] if self._takes_slots else []))

    def _inputs(self, ring: Leaves, rows: np.ndarray, slots: np.ndarray) -> Leaves:
        obs = [x[rows] for x in ring[self.seats.role.obs]]
        if not self._more:
            return obs
        games, agents = np.divmod(slots, self.pool.traits.agents)
        return [*obs, agents, self._first_game + games, *([ring[-1][rows]] if self._more == 3 else [])]

    def own_turn(self, turn: Turn, rows: np.ndarray) -> Turn:
        slots = turn.slots[rows]
        acting, times = (None if x is None else x[rows] for x in (turn.acting, turn.times))
        return Turn(self._inputs(turn.obs, rows, slots), self.seats.numbers[slots], turn.first[rows], acting, times)

    def part_of(self, whole: Rollout) -> Rollout:
        columns = self.seats.among(whole.slots)
        cut_slots = whole.slots[whole.truncated.nonzero()[1]]
        cut = self.seats.among(cut_slots)
        terminated = whole.terminated.take(columns, 1)
        own = Rollout(
            obs=[],
            actions=None,
            rewards=whole.rewards.take(columns, 1),
            discounts=self._gamma * ~terminated,
            terminated=terminated,
            truncated=whole.truncated.take(columns, 1),
            first=whole.first.take(columns, 1),
            last_obs=self._inputs(whole.last_obs, columns, whole.slots[columns]),
            final_obs=self._inputs(whole.final_obs, cut, cut_slots[cut]),
            present=whole.present.take(columns, 1),
            next_obs=whole.next_obs and [x.take(columns, 1) for x in whole.next_obs[self.seats.role.obs]],
            slots=self.seats.numbers[whole.slots[columns]],
            times=None if whole.times is None else whole.times.take(columns, 1),
        )
        return super().part_of(own)

    def on_device(self, rollout: Rollout) -> Batch:
        batch = super().on_device(rollout)
        if not self._more:
            return batch
        assert batch.ends
        (obs, slots), (end_obs, end_slots) = self._parted(batch.obs), self._parted(batch.ends.obs)
        return batch._replace(obs=obs, ends=batch.ends._replace(obs=end_obs), slots=slots, end_slots=end_slots)


class Router(Table):
    """A table with several teams or players. `on_game` gets each result before that env's next game has a move."""

    actors: Mapping[str, TeamActor]

    def __init__(
        self,
        collector: Collector | PacedCollector,
        actors: Mapping[str, TeamActor],
        players: Sequence[tuple[Seats, Player]],
        device: Device = CPU,
    ) -> None:
        super().__init__(collector, actors, device)
        self.players = players
        self._blanks = [blank(leaf, collector.pool.size) for leaf in collector.pool.action_space.leaves]

    def on_game(self, result: GameResult) -> None:
        pass

    def _move(self, turn: Turn) -> Leaves:
        for result in self.collector.read_games():
            self.on_game(result)
        actions = [leaf[: len(turn.slots)].copy() for leaf in self._blanks]

        def put(role: Role, rows: np.ndarray, leaves: Leaves) -> None:
            for into, leaf in zip(actions[role.actions], leaves, strict=True):
                into[rows] = leaf

        for actor in self.actors.values():
            if len(rows := actor.seats.among(turn.slots)):
                put(actor.seats.role, rows, actor.move(actor.own_turn(turn, rows)))
        for seats, player in self.players:
            rows = seats.among(turn.slots)
            if len(rows := rows if turn.acting is None else rows[turn.acting[rows]]):
                obs = [x[rows] for x in turn.obs[seats.role.obs]]
                put(seats.role, rows, player.move(obs, turn.slots[rows], turn.first[rows]))
        return actions

    def finish(self) -> Rollout:
        rollout = super().finish()
        for result in self.collector.read_games():
            self.on_game(result)
        return rollout
