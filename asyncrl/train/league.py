"""All that a run learns, as one process holds it: an agent for each team, and any pool of snapshots."""

import warnings
from contextlib import nullcontext
from itertools import pairwise
from typing import NamedTuple

from asyncrl.algos.algorithm import Algorithm
from asyncrl.core.processes.child import seed_globals
from asyncrl.devices.device import CPU, Device, Placement
from asyncrl.devices.peers import Peers
from asyncrl.learning.replay import Replay
from asyncrl.nets.distributions import Gaussian
from asyncrl.nets.layers import multiplications
from asyncrl.runs.checkpoint import AgentState, Header, Team, spaces_in
from asyncrl.runs.plain import space_to_plain
from asyncrl.runs.redaction import secret_defaults
from asyncrl.runs.replay_files import ReplayFiles
from asyncrl.runs.teams import joined, split
from asyncrl.settings.resolve import fields_for
from asyncrl.train import env_statistics
from asyncrl.train.agent import build
from asyncrl.train.costs import Sizes
from asyncrl.train.envs import space_difference
from asyncrl.train.games.opponents import Snapshots
from asyncrl.train.layout import Layout, Workload
from asyncrl.train.resuming import same_task
from asyncrl.train.setup import Setup, TeamSetup
from asyncrl.train.state import restore, restore_weights, state_of, stateful_objects, tensors_of

ATARI_SECONDS = 500e-6  # The emulator is not timed, and takes about this long for a step.


class Place(NamedTuple):
    """Where one process stands among a run's ranks, learners or Hogwild workers."""

    peers: Peers
    number: int
    bounds: tuple[int, ...]  # Process i has the run's envs from `bounds[i]` up to the next bound.
    steps: int  # The run had taken this many when the process started.
    seed: int

    @property
    def envs(self) -> range:
        return range(*self.bounds[self.number : self.number + 2])


class League:
    """A run without teams has one team, named "". `again` leaves out the warnings that an earlier build has given."""

    def __init__(self, setup: Setup, place: Place, device: Device = CPU, *, again: bool = False) -> None:
        self.setup = setup
        self.place = place
        self.device = device
        self.agents: dict[str, Algorithm] = {}
        with warnings.catch_warnings(action="ignore") if again else nullcontext():
            for number, (name, team) in enumerate(setup.teams.items()):
                seed_globals(setup.run.seed, number)  # Every process builds a team alike, and no two teams are alike.
                agent = build(setup.algorithm, team.settings, team.spaces, setup.model, self._placement(name))
                with device.working():
                    self.agents[name] = _restored(agent, team, setup.probe.traits.normalizers)
        saved = setup.resumed
        size = setup.lineup.pool if setup.lineup else 0
        self.opponents = Snapshots(size, saved.get("teams", {}) if saved else (), saved["agent"] if saved else {})

    def _placement(self, team: str) -> Placement:
        setup, place = self.setup, self.place
        bounds = place.bounds if place.peers.size > 1 else (place.envs.start, place.envs.stop)
        columns = tuple(int(setup.seats_of(team, range(*pair)).sum()) for pair in pairwise(bounds))
        return Placement(
            device=self.device,
            peers=place.peers,
            index=place.number,
            steps=place.steps,
            seed=place.seed,
            rollout=setup.run.rollout,
            columns=columns,
            frame_stack=setup.envs.frame_stack,
            agents=tuple(setup.lineup.names) if setup.lineup else (),
            state_shape=setup.state_shape,
        )

    @property
    def first(self) -> Algorithm:
        return next(iter(self.agents.values()))

    @property
    def replays(self) -> list[Replay]:
        return [replay for agent in self.agents.values() for replay in agent.context.replays]

    def workload(self) -> Workload:
        setup, agents = self.setup, self.agents.values()
        optimizers = (name for agent in agents for name, each in stateful_objects(agent).items() if each.is_optimizer)
        return Workload(
            hogwild=setup.is_hogwild,
            weights=sum(param.numel() for agent in agents for param in agent.parameters()),
            sizes=self._sizes(),
            most_learners=min(map(self._most_learners, self.agents)),
            own_optimizer=next(optimizers, ""),
            waits=setup.timing.waits,
            fewest_envs=setup.lineup.fewest_games(setup.run.num_envs) if setup.lineup else 1,
        )

    def _most_learners(self, team: str) -> int:
        """Each learner needs one of a replayed batch's samples. Sequences may be of any length, and so may be few."""
        agent = self.agents[team]
        if not agent.context.replays:
            return self.setup.run.num_envs
        return 1 if agent.policy.state_size else self.setup.teams[team].settings["batch_size"]

    def _sizes(self) -> Sizes:
        setup, run = self.setup, self.setup.run
        acting = updates = learning = 0.0
        weights = 0
        for team, agent in self.agents.items():
            slots = int(setup.seats_of(team, range(run.num_envs)).sum())
            count, samples = agent._updates_for(slots * run.rollout)
            optimizers = agent.context.optimizers
            acting += slots / run.num_envs * multiplications(agent.policy, backward=False)
            updates += count
            learning += samples * multiplications(agent, backward=True) + count * sum(
                x.multiplications for x in optimizers
            )
            weights = max(weights, sum(len(each.weights) for each in optimizers))
        step = ATARI_SECONDS if setup.probe.traits.atari else setup.timing.step
        return Sizes(run.num_envs, run.rollout, step, acting, updates, learning / updates, weights)

    def states(self) -> dict[str, AgentState]:
        return {team: state_of(agent) for team, agent in self.agents.items()}

    def state(self) -> AgentState:
        return joined(self.states()) | self.opponents.state()

    def restore(self, state: AgentState) -> None:
        for team, own in split(state, self.agents).items():
            restore(self.agents[team], own)
        self.opponents = Snapshots(self.opponents.size, self.agents, state)

    def save_replays(self, files: ReplayFiles) -> None:
        if files.folder and files.folder.exists():
            with self.device.working():
                files.write(self.place.number, [replay.state() for replay in self.replays])

    def restore_replays(self, files: ReplayFiles) -> None:
        setup, process = self.setup, self.place.number
        try:
            if not (self.place.steps and (memories := files.read(process))):
                return
            before = setup.resumed["settings"] if setup.resumed and self.place.steps == setup.steps else setup.settings
            if memories[0]["task"] != files.task or not same_task(before, setup.settings):
                warnings.warn(f"{files.path(process)} is not restored, since the envs have changed", stacklevel=2)
                return
            with self.device.working():
                for replay, saved in zip(self.replays, memories, strict=True):
                    replay.restore(saved)
        except ValueError as error:
            text = f"{files.path(process)} does not fit this run ({error})"
            raise ValueError(f"{text}; remove it to start with no replay") from None

    def header(self, layout: Layout, launch: str) -> Header:
        setup, run = self.setup, self.setup.settings
        learners = max(layout.processes, 1) if layout.shares == "gradients" else 1
        settings = run | {"learners": learners}
        header = Header(settings, setup.probe.spaces, setup.model is not None, self.first.policy.head, launch)
        header = header._replace(unsaved=secret_defaults(settings, fields_for(setup.algorithm)))
        if not (lineup := setup.lineup):
            return header
        teams = {}
        for name, team in setup.teams.items():
            teams[name] = Team(
                agents=[lineup.names[agent] for agent in lineup.teams[name]],
                spaces=(space_to_plain(team.spaces[0]), space_to_plain(team.spaces[1])),
                head=self.agents[name].policy.head,
                settings={key: x for key, x in team.settings.items() if x is not run[key] and x != run[key]},
            )
        return header._replace(more={"teams": teams, "agents": tuple(lineup.names), "state_shape": setup.state_shape})


def _restored(agent: Algorithm, team: TeamSetup, statistics: tuple[str, ...]) -> Algorithm:
    if saved := team.resumed or team.initial:
        if difference := space_difference(team.spaces, spaces_in(saved), exact=False):
            raise ValueError(difference)
        if saved["head"] != agent.policy.head:
            raise ValueError(f"this algorithm cannot start from the weights of {saved['settings']['algo']}")
        state = saved["agent"]
        env_statistics.compare(env_statistics.names_in(state["policy"]), statistics)
        env_statistics.add_buffers(agent, env_statistics.names_in(state["policy"]))
        # Training may move to an env with other bounds, and its actions are then scaled to those.
        if space_difference(team.spaces, (team.spaces[0], spaces_in(saved)[1]), exact=True):
            scaling = {name: x.clone() for name, x in tensors_of(agent.policy).items() if name.startswith("decoder.")}
            state = state | {"policy": state["policy"] | scaling}
        for name, module in agent.policy.named_modules() if team.has_new_std else ():
            if isinstance(module, Gaussian):
                noise = {key: x.detach().clone() for key, x in module.named_parameters(prefix=name)}
                state = state | {"policy": state["policy"] | noise}
        (restore if team.resumed else restore_weights)(agent, state)
        agent.context.rewards.normalizer.forget_unless_adaptive()
        if not team.resumed:
            env_statistics.settle(agent.policy)
    env_statistics.add_buffers(agent, statistics)
    return agent
