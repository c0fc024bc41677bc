"""The pool of frozen snapshots that a two-sided game is played against, and the Elo rating that comes of it."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
import torch

from asyncrl.runs.checkpoint import AgentState
from asyncrl.runs.teams import joined, snapshot_name, split
from asyncrl.sampler.collect import Leaves
from asyncrl.train.games.players import Player
from asyncrl.train.state import PACKED

K_FACTOR = 4.0  # One game moves the rating by this much at most, which leaves it a noise of about 20 points.
GAMES = 200  # The win rate is over this many games, and a snapshot waits for as many since the last one,
ROLLOUTS = 10  # and for this many rollouts.


@dataclass(eq=False)
class Snapshot:
    """It has the policy of each team that learns, and for ever the rating that those had when it was taken."""

    steps: int
    rating: float
    states: dict[str, AgentState]
    players: dict[str, Player] = field(default_factory=dict)  # They are made when they are first needed.


def expected_score(lead: float) -> float:
    return 1 / (1 + 10 ** (-lead / 400))


class Snapshots:
    """`saved` is the state of a run that carries on. The first snapshot, of the untrained policy, is rated 0."""

    def __init__(self, size: int, teams: Iterable[str], saved: AgentState) -> None:
        self.size = size
        self.members: list[Snapshot] = []
        self.rating = 0.0
        self.widest = 0.0  # No game has been won or lost by more than this.
        self.points: deque[float] = deque(maxlen=GAMES)
        self.games = 0  # These two count from the last snapshot.
        self.rollouts = 0
        if size and (pool := saved.get("pool")):
            pairs = zip(pool["steps"].tolist(), pool["ratings"].tolist(), strict=True)
            self.members = [Snapshot(steps, x, split(saved, teams, snapshot_name(steps))) for steps, x in pairs]
            self.rating, self.widest = pool["rating"].item(), pool["widest"].item()
            self.games, self.rollouts = pool["since"].tolist()
            self.points.extend(pool["points"].tolist())
            self._thin()

    def state(self) -> AgentState:
        if not self.size:
            return {}
        figures = {"ratings": [each.rating for each in self.members], "points": list(self.points)}
        figures = {**figures, "rating": [self.rating], "widest": [self.widest]}
        pool = {name: torch.tensor(values, dtype=torch.float64) for name, values in figures.items()}
        pool["steps"] = torch.tensor([each.steps for each in self.members], dtype=torch.int64)
        pool["since"] = torch.tensor([self.games, self.rollouts])
        state = {"pool": pool}
        for each in self.members:
            state |= joined(each.states, snapshot_name(each.steps))
        return state

    @property
    def win_rate(self) -> float:
        """A draw counts as half a win."""
        return sum(self.points) / len(self.points) if self.points else np.nan

    def count(self, results: Iterable[tuple[float, float]]) -> None:
        """Take one rollout's games, each as the opponent's rating and the margin of return over that opponent.

        The rating goes by the size of the margin, since in a game such as poker it is no use to win often but little.
        """
        self.rollouts += 1
        for rating, margin in results:
            self.games += 1
            self.points.append(0.5 + 0.5 * float(np.sign(margin)))
            self.widest = max(self.widest, abs(margin))
            score = 0.5 + 0.5 * margin / (self.widest or 1)
            self.rating += K_FACTOR * (score - expected_score(self.rating - rating))

    def is_due(self, steps: int) -> bool:
        if not self.members:
            return self.size > 0
        return self.games >= GAMES and self.rollouts >= ROLLOUTS and steps > self.members[-1].steps

    def add(self, steps: int, states: dict[str, AgentState]) -> None:
        self.members.append(Snapshot(steps, self.rating, {team: _policy_of(state) for team, state in states.items()}))
        self.games = self.rollouts = 0
        self._thin()

    def _thin(self) -> None:
        """Drop the snapshot whose neighbours are nearest to each other, so the pool stays spread over the run."""
        members = self.members
        while len(members) > self.size:
            inner = range(1, len(members) - 1)
            del members[min(inner, key=lambda index: members[index + 1].steps - members[index - 1].steps, default=0)]


def _policy_of(state: AgentState) -> AgentState:
    extra = {name: x for name, x in state["tallies"].items() if name.startswith(f"{PACKED}policy.")}
    return {"policy": state["policy"], "optimizer": {}, "tallies": extra}


class PastPlayer:
    """Plays one team's part in the games against the pool. Each game has its snapshot in `opponents`."""

    def __init__(
        self, team: str, agents: int, opponents: dict[int, Snapshot], make: Callable[[AgentState], Player]
    ) -> None:
        self.team = team
        self.agents = agents
        self.opponents = opponents
        self.make = make

    def move(self, obs: Leaves, slots: np.ndarray, first: np.ndarray) -> Leaves:
        rows_of: dict[Snapshot, list[int]] = {}
        for row, slot in enumerate(slots.tolist()):
            rows_of.setdefault(self.opponents[slot // self.agents], []).append(row)
        moves = []
        for snapshot, rows in rows_of.items():
            if self.team not in snapshot.players:
                snapshot.players[self.team] = self.make(snapshot.states[self.team])
            moves.append(snapshot.players[self.team].move([x[rows] for x in obs], slots[rows], first[rows]))
        order = np.argsort(np.concatenate(list(rows_of.values())))
        return [np.concatenate(leaf)[order] for leaf in zip(*moves, strict=True)]
