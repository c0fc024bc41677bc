"""Training in a game with teams: seating the teams, the fixed players and the snapshots, and keeping their scores."""

from collections import deque
from functools import partial

import numpy as np

from asyncrl.runs.checkpoint import AgentState
from asyncrl.runs.metrics import WINDOW, Report
from asyncrl.sampler.collect import Collector, GameResult
from asyncrl.sampler.pacing import PacedCollector
from asyncrl.train.games.lineup import side_return
from asyncrl.train.games.opponents import PastPlayer, Snapshot
from asyncrl.train.games.players import Player, PolicyPlayer, frozen, player_for
from asyncrl.train.games.routing import Router, Seats, TeamActor
from asyncrl.train.league import League
from asyncrl.train.state import restore_policy


class Contest(Router):
    """One process's games. The peers pool their results, so all of them keep the same ratings and snapshots."""

    def __init__(self, league: League, collector: Collector | PacedCollector) -> None:
        setup, place = league.setup, league.place
        assert setup.lineup
        self.league = league
        self.lineup = lineup = setup.lineup
        self._first_game = place.envs.start % setup.run.num_envs
        self._generator = np.random.default_rng(place.seed)
        self._sides = list(lineup.sides().values())
        self._is_past = lineup.past_seats(setup.run.num_envs).ravel()
        self._opponents: dict[int, Snapshot] = {}  # by the game's number in this process
        self._results: list[tuple[float, float]] = []
        self._rivals = False
        self._returns: dict[str, deque[float]] = {team: deque(maxlen=WINDOW) for team in lineup.teams}
        self._take_snapshot(place.steps)
        for game in range(len(place.envs)):
            if self._first_game + game in lineup.past:
                self._draw_opponent(game)

        actors = {}
        players: list[tuple[Seats, Player]] = []
        for index, team in enumerate(lineup.teams):
            role = lineup.role_of(team)
            seats = Seats(setup.seats_of(team, place.envs), role)
            if team in lineup.players:
                players.append(
                    (seats, player_for(lineup.players[team], team, role, place.seed + index, None, league.device))
                )
                continue
            actors[team] = TeamActor(league.agents[team], collector.pool, seats, self._first_game)
            past = PastPlayer(team, len(lineup.names), self._opponents, partial(self._player_from, team))
            players.append((Seats(setup.seats_of(team, place.envs, past=True), role), past))
        super().__init__(collector, actors, players, league.device)

    def _player_from(self, team: str, state: AgentState) -> Player:
        policy = frozen(self.league.agents[team].policy, self.device, self.league.setup.run.native)
        restore_policy(policy, state)
        return PolicyPlayer(policy, False, self.device)

    def _take_snapshot(self, steps: int) -> None:
        if self.league.opponents.is_due(steps):
            self.league.opponents.add(steps, self.league.states())

    def _draw_opponent(self, game: int) -> None:
        members = self.league.opponents.members
        self._opponents[game] = members[self._generator.integers(len(members))]

    def on_game(self, result: GameResult) -> None:
        if (past := self.lineup.past.get(self._first_game + result.env)) is not None:
            margin = side_return(result.returns, self._sides[1 - past]) - side_return(result.returns, self._sides[past])
            self._results.append((self._opponents[result.env].rating, margin))
            self._draw_opponent(result.env)
        if len(self.actors) > 1 and not self._rivals:
            returns = [side_return(result.returns, agents) for agents in self.lineup.learning.values()]
            self._rivals = not np.allclose(returns, returns[0])

    def after_rollout(self, steps: int) -> None:
        gathered = self.league.place.peers.gather((self._results, self._rivals))
        self._rivals = any(rivals for _, rivals in gathered)
        self.league.opponents.count(each for results, _ in gathered for each in results)
        self._results.clear()
        self._take_snapshot(steps)

    def scored(self, report: Report) -> Report:
        """Keep only the episodes of the teams that learn, and add each team's mean return and the rating."""
        lineup, opponents = self.lineup, self.league.opponents
        team_of = {agent: team for team, members in lineup.teams.items() for agent in members}
        episodes = []
        for episode in report.episodes:
            if not self._is_past[(slot := int(episode["env"])) % len(self._is_past)]:
                team = team_of[slot % len(lineup.names)]
                self._returns[team].append(episode["return"])
                if lineup.players:  # The sum over a game says nothing of the teams that learn.
                    episode.pop("game_return", None)
                if team in self.actors:
                    episodes.append(episode)
        if len(lineup.teams) > 1:
            means = {team: sum(own) / len(own) if own else np.nan for team, own in self._returns.items()}
            report.gauges.update({f"{team}/mean_return": mean for team, mean in means.items()})
        if lineup.pool:
            report.gauges.update(win_rate=opponents.win_rate)
        return report._replace(episodes=episodes, rivals=self._rivals, rating=opponents.rating if lineup.pool else None)
