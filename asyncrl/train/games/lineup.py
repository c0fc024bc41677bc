"""Who plays whom: a game's agents in teams, the teams that are fixed, and the two sides of a game."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from asyncrl.core.checks import unknown
from asyncrl.core.spaces import Space
from asyncrl.sampler.backends.roles import Role
from asyncrl.sampler.backends.slots import Traits

Teams: TypeAlias = dict[str, list[int]]  # Each name has its agents, as indices into the game's possible agents.


@dataclass(frozen=True)
class Lineup:
    """The teams in `players` are fixed, and the others learn. An env that is no game has one agent."""

    names: Sequence[str]
    roles: Sequence[Role]
    teams: Teams
    players: dict[str, Any]
    pool: int = 0
    past: dict[int, int] = field(default_factory=dict)  # In each of these games, a snapshot takes this side.

    @property
    def learning(self) -> Teams:
        return {team: agents for team, agents in self.teams.items() if team not in self.players}

    def role_of(self, team: str) -> Role:
        return self.roles[self.teams[team][0]]

    def first_of(self, team: str) -> str:
        return self.names[self.teams[team][0]]

    def spaces_of(self, team: str) -> tuple[Space, Space]:
        layout = self.role_of(team).layout()
        return layout.obs, layout.actions

    def with_past(self, share: float, games: int, tasks: int) -> "Lineup":
        """Give a share of the games to the pool, whose side alternates from one to the next in each task."""
        if not self.pool:
            return self
        if not self.sides():
            raise ValueError(f"a pool needs a game of two sides, and this has {self.describe()}. Set teams to two.")
        if games < 2:
            raise ValueError("a pool needs num_envs to be at least 2, so that it can take each side")
        pairs = min(max(round(share * games / 2), 1), games // 2)
        by_task = sorted(range(games - 2 * pairs, games), key=lambda game: game % tasks)
        return replace(self, past={game: index % 2 for index, game in enumerate(by_task)})

    def past_seats(self, games: int) -> np.ndarray:
        """Return [games, agents] flags, which are true where a snapshot plays."""
        sides = list(self.sides().values())
        flags = np.zeros((games, len(self.names)), bool)
        for game, side in self.past.items():
            flags[game, sides[side]] = True
        return flags

    def seats_of(self, team: str, games: int, past: bool = False) -> np.ndarray:
        """Return such flags for a team's agents: where it plays them itself, or where its `past` does."""
        return np.isin(np.arange(len(self.names)), self.teams[team]) & (self.past_seats(games) == past)

    def fewest_games(self, games: int) -> int:
        """Return the length of the shortest run of games in which, wherever it starts, every team that learns plays."""
        played = [np.flatnonzero(self.seats_of(team, games).any(1)) for team in self.learning]
        return max(int(np.diff(own, prepend=-1, append=games).max()) for own in played)

    def sides(self) -> Teams:
        """Divides the agents that learn in two: by team, by the groups in their names, or one each. It may fail: {}."""
        agents = sorted(agent for team in self.learning.values() for agent in team)
        ways = self.learning, _by_group(self.names, agents), {self.names[agent]: [agent] for agent in agents}
        return next((way for way in ways if len(way) == 2), {})

    def reported(self) -> Teams:
        """A score is given for each team, or where all the agents share one policy, for each side or group."""
        ways = self.teams, self.sides(), _by_group(self.names, range(len(self.names)))
        return next((way for way in ways if len(way) > 1), {})

    def describe(self) -> str:
        members = {team: [self.names[agent] for agent in agents] for team, agents in self.teams.items()}
        shown = {team: ", ".join(names[:4]) + (", ..." if len(names) > 4 else "") for team, names in members.items()}
        parts = [f"{team} ({shown[team]}) {'is fixed' if team in self.players else 'learns'}" for team in shown]
        pool = [f"{len(self.past)} of the games are against up to {self.pool} snapshots"] if self.past else []
        return "; ".join([*parts, *pool])


def group_of(name: str) -> str:
    """PettingZoo names the agents of a group `adversary_0`, `adversary_1` and so on."""
    return re.sub(r"[_-]?\d+$", "", name) or "agent"


def _by_group(names: Sequence[str], agents: Sequence[int]) -> Teams:
    groups: Teams = {}
    for agent in agents:
        groups.setdefault(group_of(names[agent]), []).append(agent)
    return groups


def _agents_called(word: object, names: Sequence[str], teams: Teams) -> list[int]:
    known = _by_group(names, range(len(names))) | {name: [agent] for agent, name in enumerate(names)} | teams
    if str(word) not in known:
        raise ValueError(unknown("team, agent or group", word, known))
    return known[str(word)]


def _by_hand(asked: Mapping[Any, Any] | Sequence[str], names: Sequence[str]) -> Teams:
    teams: Teams = {}
    for team, words in asked.items() if isinstance(asked, Mapping) else zip(asked, asked, strict=True):
        words = words if isinstance(words, list | tuple) else [words]
        if not (words and re.fullmatch(r"[^@/]+", str(team))):
            raise ValueError(f"a team needs some agents, and a name with no @ or /; got {team!r} with {words!r}")
        agents = sorted({agent for word in words for agent in _agents_called(word, names, {})})
        if taken := [agent for other in teams.values() for agent in other if agent in agents]:
            raise ValueError(f"teams puts {names[taken[0]]} in two teams")
        teams[str(team)] = agents
    return teams


def _by_role(agents: list[int], roles: Sequence[Role]) -> list[list[int]]:
    kinds = [roles.index(roles[agent]) for agent in agents]
    return [[agent for agent, own in zip(agents, kinds, strict=True) if own == kind] for kind in dict.fromkeys(kinds)]


def _name_for(agents: list[int], names: Sequence[str], taken: Teams) -> str:
    groups = _by_group(names, range(len(names)))
    whole = [group for group, members in groups.items() if members == agents]
    own = [names[agents[0]]] if len(agents) == 1 or len(_by_group(names, agents)) == 1 else []
    if not (free := [name for name in (*whole, *own, "shared") if name not in taken]):
        raise ValueError(f"teams leaves {names[agents[0]]} out, and its team would have no name: put it in one")
    return free[0]


def lineup_for(
    traits: Traits, asked: Mapping[Any, Any] | Sequence[str], players: Mapping[Any, Any], pool: int = 0
) -> Lineup:
    """The agents that neither `asked` nor `players` names share one policy, unless the game's spaces differ."""
    names = traits.names or ("agent",)
    roles = traits.roles or (Role(traits.observation_space, traits.action_space, traits.mask),)
    teams = _by_hand(asked, names)
    fixed: dict[str, Any] = {}
    for word, player in players.items():
        agents = _agents_called(word, names, teams)
        if clash := [team for team in fixed if set(agents) & set(teams[team])]:
            raise ValueError(f"both {clash[0]} and {word} have a player, and they have an agent in common")
        name = next((team for team, members in teams.items() if members == agents), str(word))
        teams = {team: rest for team, members in teams.items() if (rest := [x for x in members if x not in agents])}
        teams[name] = agents
        fixed[name] = player
    for team, agents in teams.items():
        if len(parts := _by_role(agents, roles)) > 1:
            odd = " and ".join(names[part[0]] for part in parts[:2])
            raise ValueError(f"{odd} cannot both be in the team {team}, since their spaces differ")
    others = [agent for agent in range(len(names)) if not any(agent in team for team in teams.values())]
    groups = _by_group(names, others).values() if roles.count(roles[0]) < len(roles) else [others]
    for agents in (part for group in groups for part in _by_role(group, roles)):
        teams[_name_for(agents, names, teams)] = agents
    return Lineup(names, roles, dict(sorted(teams.items(), key=lambda pair: pair[1])), fixed, pool)


def side_return(returns: Sequence[float], agents: Sequence[int]) -> float:
    """Return the mean over those of the agents that joined the game, or 0 if none did."""
    own = [returns[agent] for agent in agents if not np.isnan(returns[agent])]
    return sum(own) / max(len(own), 1)
