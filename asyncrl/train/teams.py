"""A run with teams: one trainer has an agent for each team that learns, beside any fixed players and snapshots."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np

from asyncrl.algos.algorithm import Algorithm
from asyncrl.core.rollout import Rollout
from asyncrl.core.shared.arrays import SharedArrays
from asyncrl.devices.device import CPU
from asyncrl.learning.replay import Replay
from asyncrl.runs.checkpoint import AgentState, Header, Team
from asyncrl.runs.metrics import WINDOW, Episode, Report, Restarts, numbered_from
from asyncrl.runs.plain import space_to_plain
from asyncrl.runs.teams import joined
from asyncrl.sampler.collect import Collector, GameResult
from asyncrl.sampler.pool import Replaced
from asyncrl.train.games.lineup import side_return
from asyncrl.train.games.opponents import PastPlayer, Snapshot, Snapshots
from asyncrl.train.games.players import Player, PolicyPlayer, frozen, player_for
from asyncrl.train.games.routing import Seats, Table, TeamActor
from asyncrl.train.learner import Learner
from asyncrl.train.setup import Setup
from asyncrl.train.state import restore, restore_policy, snapshot
from asyncrl.train.trainer import Trainer

MOST_IDLE_STEPS = 50_000  # A run gives up if each game takes this many steps with no move by a team that learns.


class League:
    """Holds all that a run with teams learns. `agent` is the first team's."""

    def __init__(self, setup: Setup, agent: Algorithm) -> None:
        assert setup.lineup
        self.setup = setup
        self.lineup = setup.lineup
        self.agents = self.beside(agent)
        saved = setup.resumed["agent"] if setup.resumed else {}
        teams = setup.resumed.get("teams", {}) if setup.resumed else {}
        self.pool = Snapshots(self.lineup.pool, teams, saved) if self.lineup.pool else None

    def beside(self, agent: Algorithm) -> dict[str, Algorithm]:
        """Builds the other teams' agents where the first team's is."""
        (first, _), *others = self.setup.teams.items()
        peers, device = agent.context.placement.peers, agent.context.device
        return {first: agent} | {team: own.build_agent(peers, device=device, again=True) for team, own in others}

    def states(self) -> dict[str, AgentState]:
        return {team: snapshot(agent) for team, agent in self.agents.items()}

    def state(self) -> AgentState:
        return joined(self.states()) | (self.pool.state() if self.pool else {})

    def unused_settings(self) -> dict[str, str]:
        first, *others = (self.setup.teams[team].unused_settings(agent) for team, agent in self.agents.items())
        return {key: reason for key, reason in first.items() if all(key in other for other in others)}

    def described(self, header: Header) -> Header:
        teams, run = {}, self.setup.settings
        for team, own in self.setup.teams.items():
            teams[team] = Team(
                agents=[self.lineup.names[agent] for agent in self.lineup.teams[team]],
                spaces=(space_to_plain(own.probe.spaces[0]), space_to_plain(own.probe.spaces[1])),
                head=self.agents[team].policy.head,
                settings={key: x for key, x in own.settings.items() if x is not run[key] and x != run[key]},
            )
        placement = next(iter(self.agents.values())).context.placement
        return header._replace(more={"teams": teams, "agents": placement.agents, "state_shape": placement.state_shape})


class TeamTrainer(Trainer):
    """Each team that learns has a `Learner` of its own, and all of them count the steps of the whole run."""

    def __init__(
        self,
        league: League,
        setup: Setup,
        agent: Algorithm,
        restarts: Restarts,
        processes: ExitStack,
        cleanup: ExitStack,
    ) -> None:
        first, *others = setup.teams.values()
        if agent.hogwild:  # Its updates assume weights that are hardly older than its rollout, and a CPU.
            first = replace(first, settings=first.settings | {"on_policy": True, "device": "cpu"})
        super().__init__(first, agent, restarts, processes, cleanup)
        self.league = league
        self.lineup = league.lineup
        self.device = self.agent.context.device
        if self.device is not CPU:
            league.agents = league.beside(self.agent)
        learners = [self.learner]
        for own, other in zip(others, list(league.agents.values())[1:], strict=True):
            if self.peers.size > 1:
                restore(other, self.peers.gather({} if self.peers.rank else snapshot(other))[0])
            counters = cleanup.enter_context(SharedArrays({"steps": setup.steps, "updates": 0}))
            learners.append(Learner(own, other, self.envs, counters, has_lag=not self.config.on_policy))
            cleanup.callback(learners[-1].close)
        self.learners = dict(zip(league.agents, learners, strict=True))
        self._learnt_at = dict.fromkeys(learners, setup.steps)

        seed = setup.env_seed(self.peers.rank * self.envs.size, setup.steps)
        self._generator = np.random.default_rng(seed)
        self._sides = list(self.lineup.sides().values())
        self._is_past = self.lineup.past_seats(self.run.num_envs)
        self._opponents: dict[int, Snapshot] = {}
        self._results: list[tuple[float, float]] = []
        self._rivals = False
        self._returns: dict[str, deque[float]] = {team: deque(maxlen=WINDOW) for team in self.lineup.teams}
        self._take_snapshot(setup.steps)
        for env in self.lineup.past:
            self._draw_opponent(env)
        self.table = self._seat(seed)

    def _seat(self, seed: int) -> Table:
        lineup = self.lineup
        collector = Collector(self.envs, self.run.rollout, 1.0, next_obs=self.agent.needs_next_obs)
        collector.resume(seed)
        actors: list[TeamActor] = []
        players: list[tuple[Seats, Player]] = []
        for index, team in enumerate(lineup.teams):
            role = lineup.role_of(team)
            seats = Seats(collector, lineup.seats_of(team, self.run.num_envs), role)
            if team in lineup.players:
                arguments = team, lineup.first_of(team), role, seed + index, False, self.device
                players.append((seats, player_for(lineup.players[team], *arguments)))
                continue
            actors.append(TeamActor(self.league.agents[team], collector, seats))
            self.learners[team].actor = actors[-1]
            if self._opponents:
                past = PastPlayer(team, len(lineup.names), self._opponents, partial(self._player_from, team))
                players.append((Seats(collector, lineup.seats_of(team, self.run.num_envs, past=True), role), past))
        return Table(collector, actors, players, self._on_game, self.device)

    def _player_from(self, team: str, state: AgentState) -> Player:
        policy = frozen(self.league.agents[team].policy, self.device, self.run.native)
        restore_policy(policy, state)
        return PolicyPlayer(policy, False, self.device)

    def _take_snapshot(self, steps: int) -> None:
        if self.league.pool and self.league.pool.is_due(steps):
            self.league.pool.add(steps, self.league.states())

    def _draw_opponent(self, env: int) -> None:
        assert self.league.pool
        members = self.league.pool.members
        self._opponents[env] = members[self._generator.integers(len(members))]

    def _on_game(self, result: GameResult) -> None:
        if (past := self.lineup.past.get(result.env)) is not None:
            margin = side_return(result.returns, self._sides[1 - past]) - side_return(result.returns, self._sides[past])
            self._results.append((self._opponents[result.env].rating, margin))
            self._draw_opponent(result.env)
        if len(self.learners) > 1 and not self._rivals:
            returns = [side_return(result.returns, agents) for agents in self.lineup.learning.values()]
            self._rivals = not np.allclose(returns, returns[0])

    def train(self) -> Iterator[Report]:
        learners, context = self.learners.values(), self.agent.context
        idle = 0
        while context.steps < self.run.steps:
            if self.envs.needs_reset:
                self.table.collector.resume()
                for learner in learners:
                    learner.note_gap()
            try:
                for t in range(self.run.rollout):
                    self.table.step(t)
                    for learner in learners:
                        learner.update_during(t)
                whole = self.table.finish()
            except Replaced:  # A worker failed, so the rollout under way is dropped.
                continue
            before = context.steps
            self._start(whole)
            idle = 0 if context.steps > before else idle + self.run.rollout
            if idle >= MOST_IDLE_STEPS:
                raise ValueError(f"no team that learns ({', '.join(self.learners)}) has moved in {idle:,} steps")
            at_an_end = before == context.placement.steps or context.steps >= self.run.steps
            if at_an_end or self.config.on_policy:
                for learner in learners:
                    learner.update()
            if self.league.pool:
                self.league.pool.count(each for part in self.peers.gather(self._results) for each in part)
                self._results.clear()
                self._take_snapshot(context.steps)
            yield self._report(whole.episodes, at_an_end)

    def _start(self, whole: Rollout) -> None:
        """A team that has had no outcome learns nothing, since even a gradient of 0 would let momentum move it."""
        before = self.agent.context.steps
        rollouts = [actor.part_of(whole) for actor in self.table.actors]
        counts = [self.peers.total(int(np.count_nonzero(rollout.present))) for rollout in rollouts]
        for learner, rollout, count in zip(self.learners.values(), rollouts, counts, strict=True):
            if count:
                learner.counters["steps"] = before
                learner.start(rollout)
            newest = before + sum(counts) - self._learnt_at[learner]  # So `context.every` misses no period.
            learner.context.advance(before + sum(counts), newest, learner.context.exactly_on_policy)
            if count:
                self._learnt_at[learner] = learner.context.steps

    def _report(self, ended: list[Episode], wait: bool) -> Report:
        lineup, pool, agents = self.lineup, self.league.pool, len(self.lineup.names)
        team_of = {agent: team for team, members in lineup.teams.items() for agent in members}
        own = [episode for episode in ended if not self._is_past.flat[int(episode["env"])]]
        episodes = []
        for part in self.peers.gather(numbered_from(self.peers.rank * self.envs.size, own)):
            for episode in part:
                team = team_of[int(episode["env"]) % agents]
                self._returns[team].append(episode["return"])
                if lineup.players:  # The sum over a game says nothing of the teams that learn.
                    episode.pop("game_return", None)
                if team in self.learners:
                    episodes.append(episode)
        report = _merged({team: learner.report([], wait=wait) for team, learner in self.learners.items()})
        report.seconds["inference"] += self.table.seconds
        if len(lineup.teams) > 1:
            means = {team: sum(own) / len(own) if own else np.nan for team, own in self._returns.items()}
            report.gauges.update({f"{team}/mean_return": mean for team, mean in means.items()})
        if pool:
            report.gauges.update(win_rate=pool.win_rate)
        return report._replace(episodes=episodes, rivals=self._rivals, rating=pool.rating if pool else None)

    def state(self) -> AgentState:
        return self.league.state()

    def _replays(self) -> list[Replay]:
        return [replay for agent in self.league.agents.values() for replay in agent.context.replays]


def _merged(reports: dict[str, Report]) -> Report:
    """Where several teams learn, each one's diagnostics are named "TEAM/KEY"."""
    first, *others = reports.values()
    if not others:
        return first

    def named(part: str) -> dict:
        return {f"{team}/{key}": x for team, report in reports.items() for key, x in getattr(report, part).items()}

    seconds = {phase: sum(report.seconds[phase] for report in reports.values()) for phase in ("inference", "learning")}
    return first._replace(
        rewarded=any(report.rewarded for report in reports.values()),
        seconds=first.seconds | seconds,
        gauges=named("gauges"),
        peaks=named("peaks"),
        sums=named("sums"),
    )
