"""Several policies in one checkpoint, and each of them as a checkpoint of its own.

The first team's state has the usual parts, such as "policy". Another's are "policy@TEAM", and a snapshot's are
"policy@TEAM@step-N".
"""

from collections.abc import Iterable, Mapping

from asyncrl.core.checks import unknown
from asyncrl.runs.checkpoint import AgentState, Checkpoint

PARTS = ("policy", "optimizer", "tallies")


def snapshot_name(steps: int) -> str:
    return f"step-{steps}"


def _suffix(index: int, team: str, snapshot: str) -> str:
    return f"@{team}@{snapshot}" if snapshot else f"@{team}" if index else ""


def joined(states: Mapping[str, AgentState], snapshot: str = "") -> AgentState:
    teams = enumerate(states.items())
    return {part + _suffix(index, team, snapshot): own[part] for index, (team, own) in teams for part in PARTS}


def split(state: AgentState, teams: Iterable[str], snapshot: str = "") -> dict[str, AgentState]:
    return {
        team: {part: state[part + _suffix(index, team, snapshot)] for part in PARTS} for index, team in enumerate(teams)
    }


def snapshots_in(state: AgentState) -> list[str]:
    return [snapshot_name(steps) for steps in state["pool"]["steps"].tolist()] if "pool" in state else []


def selected(saved: Checkpoint, name: str) -> Checkpoint:
    """Return the checkpoint of the team, the agent or the snapshot that has this name."""
    teams, snapshots = saved.get("teams", {}), snapshots_in(saved["agent"])
    if name in snapshots:
        return saved | {"agent": joined(split(saved["agent"], teams, name))}
    if not teams:
        raise ValueError(f"this run has one policy and no snapshots, so it has none named {name!r}")
    if not (found := name if name in teams else _team_with(saved, name)):
        known = [*teams, *snapshots]
        raise ValueError(f"{unknown('team or snapshot', name, known).partition('. ')[0]}. It has {', '.join(known)}.")
    team = teams[found]
    own = saved | {"agent": split(saved["agent"], teams)[found], "settings": saved["settings"] | team["settings"]}
    del own["teams"]
    return own | {"spaces": team["spaces"], "head": team["head"]}


def _team_with(saved: Checkpoint, agent: str) -> str:
    return next((name for name, team in saved["teams"].items() if agent in team["agents"]), "")


def one_policy(saved: Checkpoint, agent: str = "") -> Checkpoint:
    """Return the checkpoint of the policy that played `agent`, or else of the run's only policy."""
    if not (teams := list(saved.get("teams", {}))):
        return saved
    if name := _team_with(saved, agent) or (teams[0] if len(teams) == 1 else ""):
        return selected(saved, name)
    text = f"this run has a policy for each of {', '.join(teams)}" + (f", and none for {agent}" if agent else "")
    raise ValueError(f"{text}. Name one of them, as in RUN@{teams[0]}, or with team= in asyncrl.load.")
