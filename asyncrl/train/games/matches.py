"""Scoring whole episodes and games: each team's return, or a match in which two players take each side in turn."""

import math
import statistics
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from asyncrl.nets.policy import Policy
from asyncrl.runs.metrics import Episode, Row, episode_means, episode_scores
from asyncrl.sampler.collect import Collector, Leaves, Turn
from asyncrl.sampler.pacing import PacedCollector
from asyncrl.sampler.pool import Pool
from asyncrl.train.games.lineup import Lineup, side_return
from asyncrl.train.games.players import Player, PlayerLike, loaded, player_for
from asyncrl.train.games.routing import Router, Seats

# It gets the episodes and the steps so far, and whether the first episode is under way.
OnStep = Callable[[int, int, bool], object]
Z_95 = 1.96


class Game(NamedTuple):
    episodes: list[Episode]
    returns: list[float]  # by agent
    course: int  # In a match, games that went alike have the same.


class Notary(Router):
    """Keeps a checksum of what the agents of each env have seen and done."""

    def __init__(
        self, collector: Collector | PacedCollector, players: Sequence[tuple[Seats, Player]], is_match: bool
    ) -> None:
        super().__init__(collector, {}, players)
        self.is_match = is_match
        self.courses: dict[int, int] = {}

    def _move(self, turn: Turn) -> Leaves:
        actions = super()._move(turn)
        for row, slot in enumerate(turn.slots.tolist()) if self.is_match else ():
            if turn.acting is None or turn.acting[row]:
                env, move = slot // self.collector.pool.traits.agents, (x[row] for x in (*turn.obs, *actions))
                self.courses[env] = zlib.crc32(b"".join(x.tobytes() for x in move), self.courses.get(env, 0))
        return actions


def wilson_interval(share: float, games: int) -> list[float]:
    """Return a 95% interval. It is a little too wide if there are draws, which vary less than wins and losses."""
    weight = Z_95**2 / games
    reach = math.sqrt(weight * share * (1 - share) + weight**2 / 4)
    return [
        max((share + weight / 2 - reach) / (1 + weight), 0.0),
        min((share + weight / 2 + reach) / (1 + weight), 1.0),
    ]


@dataclass
class Referee:
    """`policy_of` gives the run's own policy for an agent's name. The pool's envs must have `max_episode_steps`."""

    pool: Pool
    lineup: Lineup
    policy_of: Callable[[str], Policy]
    deterministic: bool | None
    on_step: OnStep = lambda episodes, steps, first: None
    is_paced: bool = False  # Envs that are no games go at their own pace.
    _games: int = 0
    _steps: int = 0
    _ways: dict[str, None] = field(default_factory=dict)  # The run's own policies act in these ways.

    def scores(self, episodes: int, seed: int) -> Row:
        """A game counts as one episode, with its agents' mean. Fixed players count only if there are no others."""
        lineup, agents = self.lineup, len(self.lineup.names)
        counted = [agent for own in (lineup.learning or lineup.teams).values() for agent in own]
        games = self._play(episodes, seed, {})

        def episodes_of(members: list[int], games: list[Game] = games) -> list[Episode]:
            return [each for game in games for each in game.episodes if each["env"] % agents in members]

        row = episode_scores(episodes_of(counted), self.pool.options.info_sum)
        if self.pool.traits.names:
            by_game = [own for game in games if (own := episodes_of(counted, [game]))]
            returns = [statistics.fmean(each["return"] for each in own) for own in by_game]
            row |= {"episodes": len(games), "games": len(games), "cut": _cut(games)}
            row |= {"returns": returns, "std_return": float(np.std(returns or [0]))}
        means = {name: episode_means(episodes_of(own))["mean_return"] for name, own in lineup.reported().items()}
        return row | self._actions() | {f"{name}/mean_return": mean for name, mean in means.items()}

    def match(self, opponent: PlayerLike, games: int, seed: int) -> Row:
        """The side with the higher mean return wins a game. Every figure is that of the run, and not the opponent's."""
        if not (sides := self.lineup.sides()):
            text = f"a match needs a game of two sides, and this has {self.lineup.describe()}"
            raise ValueError(f"{text}. Use --player to give some of them to another player.")
        returns: list[float] = []
        margins: list[float] = []
        lengths: list[float] = []
        by_side: Row = {}
        cut, independent = 0, 0
        for index, (name, ours) in enumerate(sides.items()):
            theirs = list(sides.values())[1 - index]
            played = self._play(math.ceil(games / 2), seed + index * self.pool.size, dict.fromkeys(theirs, opponent))
            own = [side_return(game.returns, ours) for game in played]
            leads = [x - side_return(game.returns, theirs) for x, game in zip(own, played, strict=True)]
            moves = [sum(each["length"] for each in game.episodes) for game in played]
            by_side |= {f"{name}/mean_return": statistics.fmean(own), f"{name}/win_rate": _points(leads)}
            cut += _cut(played)
            # Where neither the players nor the game leave anything to chance, one game is played over and over.
            independent += (
                len(played) if len({(game.course, x) for game, x in zip(played, leads, strict=True)}) > 1 else 1
            )
            returns += own
            margins += leads
            lengths += moves
        row = episode_scores([{"return": x, "length": n} for x, n in zip(returns, lengths, strict=True)])
        row |= {
            name: int((np.sign(margins) == sign).sum()) for name, sign in (("wins", 1), ("draws", 0), ("losses", -1))
        }
        row |= {"win_rate": _points(margins), "interval": wilson_interval(_points(margins), independent)}
        return row | {"games": len(margins), "independent_games": independent, "cut": cut} | self._actions() | by_side

    def _actions(self) -> Row:
        return {"actions": " and ".join(self._ways) or "the players' own"}

    def _table(self, others: dict[int, PlayerLike], seed: int) -> Notary:
        lineup, players = self.lineup, []
        collector = (PacedCollector if self.is_paced and not self.pool.traits.names else Collector)(self.pool, 1, 1.0)
        for team, members in lineup.teams.items():
            for agents in ([x for x in members if x in others], [x for x in members if x not in others]):
                if agents:
                    name, role = lineup.names[agents[0]], lineup.role_of(team)
                    given = others.get(agents[0], lineup.players.get(team))
                    player = loaded(self.policy_of(name) if given is None else given, team, name, role)
                    if given is None and isinstance(player, Policy):
                        self._ways |= dict.fromkeys(player.distribution.way(self.deterministic).split(" and "))
                    seats = Seats(np.isin(np.arange(self.pool.size) % len(lineup.names), agents), role)
                    players.append((seats, player_for(player, team, role, seed + agents[0], self.deterministic)))
        collector.resume(seed)
        torch.default_generator.manual_seed(seed)
        return Notary(collector, players, is_match=bool(others))

    def _play(self, games: int, seed: int, others: dict[int, PlayerLike]) -> list[Game]:
        """Each env plays a fixed quota, since taking the first games to end would favour short ones."""
        pool, agents = self.pool, len(self.lineup.names)
        table = self._table(others, seed)
        envs = pool.size // agents
        quotas = {env: len(range(env, games, envs)) for env in range(min(envs, games))}
        played: dict[int, list[Game]] = {env: [] for env in quotas}
        episodes: dict[int, list[Episode]] = {env: [] for env in quotas}  # These are of the games under way,
        ages = dict.fromkeys(quotas, 0)  # which have lasted this many steps.
        limit = (pool.options.max_episode_steps or 0) * (agents if pool.traits.holds else 1)

        def end(env: int, returns: list[float], is_last: bool = False) -> None:
            played[env].append(Game(episodes[env], returns, table.courses.pop(env, 0)))
            episodes[env], ages[env] = [], 0
            self._games += 1
            if is_last or len(played[env]) == quotas[env]:
                del ages[env]

        while ages:
            self.on_step(self._games, self._steps, not (played[0] or self._games >= games))
            self._steps += pool.size
            table.step(0)
            for episode in table.collector.finish([], None, {}).episodes:
                if (env := int(episode["env"]) // agents) in ages:
                    episodes[env].append(episode)
                    if not pool.traits.names:  # Each episode is a game of one agent.
                        end(env, [episode["return"]])
            results = dict(table.collector.read_games())
            for env in list(ages):
                ages[env] += 1
                if env in results:
                    end(env, results[env])
                elif ages[env] > limit and episodes[env]:
                    # A game whose agents die and come back may never end, though no episode is long enough to be cut.
                    end(env, _totals(episodes[env], agents), is_last=True)
        return [game for own in played.values() for game in own]


def _totals(episodes: list[Episode], agents: int) -> list[float]:
    return [sum(each["return"] for each in episodes if each["env"] % agents == agent) for agent in range(agents)]


def _cut(games: list[Game]) -> int:
    return sum(any(each.get("cut") for each in game.episodes) for game in games)


def _points(margins: list[float]) -> float:
    return 0.5 + 0.5 * float(np.sign(margins).mean())
