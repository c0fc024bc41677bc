"""Resolving a run: from the user's arguments, a checkpoint and a look at one env, to all that training needs."""

import importlib.util
import secrets
import sys
import warnings
from collections.abc import Collection, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from asyncrl.algos.algorithm import Algorithm
from asyncrl.algos.foreign import refuse_foreign, translation
from asyncrl.core.host import bind
from asyncrl.core.processes.child import seed_globals
from asyncrl.core.shared.segment import require_memory
from asyncrl.core.spaces import image_of
from asyncrl.devices import cuda
from asyncrl.devices.device import CPU, Device, Placement
from asyncrl.devices.distributed import local_share, own_cores
from asyncrl.devices.peers import Peers
from asyncrl.nets.distributions import Gaussian
from asyncrl.nets.layers import MLP, Ensemble
from asyncrl.runs.checkpoint import Checkpoint, spaces_in
from asyncrl.runs.metrics import Restarts
from asyncrl.runs.plain import decode
from asyncrl.runs.teams import one_policy
from asyncrl.settings.fields import Settings, fields_in, pick
from asyncrl.settings.resolve import (
    Facts,
    cleaned,
    fields_for,
    is_stored,
    learners_in,
    refuse_constants,
    resolve,
    team_settings,
    unused_settings,
)
from asyncrl.settings.schema import EnvConfig, RunConfig, TrainerConfig
from asyncrl.train import user_code
from asyncrl.train.agent import build, sight_of
from asyncrl.train.envs import (
    Envs,
    Probe,
    Tasks,
    as_tasks,
    envs_for,
    is_atari_game,
    space_difference,
)
from asyncrl.train.games.lineup import Lineup, lineup_for
from asyncrl.train.games.players import name_of_player, remembered_players
from asyncrl.train.resuming import carried_over, remembered
from asyncrl.train.state import restore, restore_weights, stateful_objects, tensors_of
from asyncrl.train.user_code import BUILT_IN_FIELDS, Model


@dataclass(frozen=True)
class Setup:
    """Any process that has this can build the run's envs and its agent."""

    settings: Settings
    preset_reason: str
    algorithm: type[Algorithm]
    model: Model | None
    envs: Envs
    probe: Probe
    resumed: Checkpoint | None
    initial: Checkpoint | None
    may_choose_learners: bool
    lineup: Lineup | None = None  # This is None if every slot goes to one policy, which sees only observations.
    teams: dict[str, "Setup"] = field(default_factory=dict)  # Each team that learns has a setup of its own,
    team: str = ""  # which has its name here.

    @property
    def run(self) -> RunConfig:
        return pick(RunConfig, self.settings)

    @property
    def learners(self) -> int:
        return learners_in(self.algorithm, self.settings)

    @property
    def steps(self) -> int:
        """The run had taken this many steps before this call."""
        return self.resumed["monitor"]["steps"] if self.resumed else 0

    @property
    def own_code(self) -> bool:
        """The algorithm or the model is the user's."""
        return self.model is not None or not user_code.is_built_in(self.algorithm)

    @property
    def attributes(self) -> Settings:
        """A callback had set these in the envs before the run was resumed."""
        return decode(self.resumed.get("attributes", {})) if self.resumed else {}

    def env_seed(self, slot: int, steps: int) -> int:
        """The seed moves with the step count, so a resumed run sees new episodes.

        It stays within 31 bits, since envs hand it to `np.random.seed` and to C libraries.
        """
        return (self.run.seed * 1_000_003 + steps) % 2**30 + slot

    def build_agent(
        self,
        peers: Peers,
        *,
        device: Device = CPU,
        worker: int = 0,
        first_slot: int | None = None,
        steps: int | None = None,
        again: bool = False,
    ) -> Algorithm:
        """Builds the agent of one rank, learner or Hogwild worker, which starts when the run has taken `steps` steps.

        `again` says that the run has built one before, whose warnings need no repeating.
        """
        if self.teams:
            return next(iter(self.teams.values())).build_agent(peers, device=device, again=again)
        run = self.run
        index = peers.rank + worker
        steps = self.steps if steps is None else steps
        slots = run.num_envs * self.probe.agents
        seed = self.env_seed(index * slots if first_slot is None else first_slot, steps)
        seed_globals(run.seed, peers.rank)
        placement = Placement(device, peers, index, steps, seed, run.rollout, slots, self.envs.frame_stack)
        if self.lineup:
            shape = self.probe.traits.observation_space[-1].shape if self.envs.options.game_state else ()  # type: ignore[index]
            seats = int(self.lineup.seats_of(self.team, run.num_envs).sum())
            placement = replace(placement, slots=seats, agents=tuple(self.lineup.names), state_shape=shape)
        with warnings.catch_warnings(action="ignore") if again else nullcontext():
            return self._restored(build(self.algorithm, self.settings, self.probe.spaces, self.model, placement))

    def _restored(self, agent: Algorithm) -> Algorithm:
        spaces = self.probe.spaces
        if saved := self.resumed or self.initial:
            if difference := space_difference(spaces, spaces_in(saved), exact=False):
                raise ValueError(difference)
            if saved["head"] != agent.policy.head:
                raise ValueError(f"this algorithm cannot start from the weights of {saved['settings']['algo']}")
            state = saved["agent"]
            # Training may move to an env with other bounds, and its actions are then scaled to those.
            if space_difference(spaces, (spaces[0], spaces_in(saved)[1]), exact=True):
                scaling = {
                    name: x.clone() for name, x in tensors_of(agent.policy).items() if name.startswith("decoder.")
                }
                state = state | {"policy": state["policy"] | scaling}
            (restore if self.resumed else restore_weights)(agent, state)
            agent.context.rewards.normalizer.forget_unless_adaptive()
        return agent

    def unused_settings(self, agent: Algorithm) -> dict[str, str]:
        context = agent.context
        has = {
            "atari": self.envs.atari,
            "game": self.probe.traits.names,
            "trainer": not agent.hogwild,
            "replay": context.replays,
            "optimizer": context.optimizers,
            "image": any(image_of(leaf, "shorter") for leaf in context.observation_space.leaves),
            "mlp": agent.policy.network is None or any(isinstance(x, MLP | Ensemble) for x in agent.modules()),
            "cnn": agent.policy.encoder.cnns,
            "gaussian": any(isinstance(module, Gaussian) for module in agent.modules()),
        }
        return unused_settings(self.algorithm, self.settings, [part for part, found in has.items() if found])

    def check_own_state(self, agent: Algorithm) -> None:
        """What the context did not make is neither averaged over the ranks nor shared among Hogwild's workers."""
        for name, each in stateful_objects(agent).items():
            if each.is_optimizer and (agent.context.placement.peers.size > 1 or self.learners > 1):
                raise ValueError(f"{name} would not average its gradients with the others': use context.optimizer")
            if agent.hogwild and self.run.workers:
                text = f"each Hogwild worker has its own {name}, so a checkpoint cannot hold it for a resume"
                warnings.warn(text, stacklevel=2)

    def announce(
        self, agent: Algorithm, layout_reason: str, unused: dict[str, str], sources: Iterable[Collection[str]]
    ) -> None:
        """Names the preset and the layout, and warns of each unused setting that the user's `sources` hold."""
        name = self.run.algo.rpartition(":")[2]
        print(f"asyncrl: {name} with the {self.run.preset} preset ({self.preset_reason})", file=sys.stderr)
        if self.lineup and (len(self.lineup.teams) > 1 or self.lineup.pool):
            print(f"asyncrl: {self.lineup.describe()}", file=sys.stderr)
        for team in (team for team in self.teams.values() if team.run.preset != self.run.preset):
            print(f"asyncrl: {team.team} has the {team.run.preset} preset ({team.preset_reason})", file=sys.stderr)
        if self.lineup and self.algorithm.hogwild:
            print(f"asyncrl: {name} has one trainer here, and its workers only step envs", file=sys.stderr)
        if self.learners > 1:
            print(
                f"asyncrl: {self.learners} learners divide the envs and the updates ({layout_reason})", file=sys.stderr
            )
        elif self.may_choose_learners:
            print(f"asyncrl: one trainer makes the updates ({layout_reason})", file=sys.stderr)
        if departures := agent.departures(self.settings):
            print(f"asyncrl: unlike the published algorithm, this has {', '.join(departures)}", file=sys.stderr)
        for key in (key for source in sources if not is_stored(source) for key in source if key in unused):
            warnings.warn(f"the setting {key} has no effect here: {unused[key]}{translation(key)}", stacklevel=2)


def resolve_setup(
    tasks: Tasks,
    asked: Settings,
    model: Model | str | None,
    resumed: Checkpoint | None,
    edits: Settings,
    initial: Checkpoint | None,
    peers: Peers,
) -> Setup:
    """`asked` is not checked yet. `edits` are the changes that the user has made to a resumed run's settings.toml."""
    asked = dict(asked)
    stored = resumed["settings"] | edits if resumed else {}
    algorithm = user_code.algorithm_for(asked.pop("algo", None), resumed["settings"]["algo"] if resumed else "", edits)
    fields = BUILT_IN_FIELDS | fields_for(algorithm)
    refuse_foreign([*asked, *edits], fields)
    refuse_constants(asked, fields)
    given = cleaned(asked, fields)
    tasks = tasks or as_tasks(given.get("env"))
    model = model or given.get("model")
    saved = resumed or initial
    if saved:
        user_code.check_stored(saved["settings"], algorithm)
    stored_model = (stored if resumed else saved["settings"]).get("model", "") if saved else ""
    factory = user_code.find_model(model, stored_model, saved["own_model"] if saved else None)
    if resumed:
        edits = cleaned(edits, fields)
        tasks, env_settings = remembered(stored | edits, tasks, given)
        given = edits | given | env_settings
    if not tasks:
        raise ValueError("an env is needed, such as CartPole-v1")
    names = tuple(user_code.name_of(task) if isinstance(task, str) else "" for task in tasks)
    given["env"] = "" if "" in names else names[0] if len(names) == 1 else names
    given["algo"] = user_code.algorithm_name(algorithm)
    given["model"] = user_code.name_of(model) if model else stored_model

    # The preset depends on the spaces, and those on the settings that build the env. So a draft comes first.
    share = local_share()
    atari = is_atari_game(tasks, stored | given)
    gpu = atari and not algorithm.hogwild and (stored | given).get("device", "auto") == "auto" and cuda.gpu_in_sight()
    facts = Facts(None, atari, len(tasks), factory is not None, own_cores(), peers.size, gpu, secrets.randbelow(2**31))
    before, start = (each["settings"] if each else None for each in (resumed, initial))
    settings_for = partial(resolve, algorithm, given, resumed=before, initial=start, other_fields=BUILT_IN_FIELDS)
    draft = settings_for(facts).values
    _check_machine(draft)
    if draft["seed"] == facts.random_seed:
        facts = facts._replace(random_seed=peers.agree(facts.random_seed, 2 * draft["stall_limit"]))
    if draft["pin"] and share.size > 1:
        bind(share.rank, share.size)
    earlier_restarts = resumed["restarts"] if resumed else 0
    with_state = sight_of(algorithm) == "state"
    envs = envs_for(tasks, draft, with_state)
    probe = envs.probe(pick(RunConfig, draft), Restarts(draft["max_restarts"], earlier_restarts))
    lineup = _lineup(algorithm, probe, draft, given, stored)
    facts = facts._replace(
        teams=bool(lineup), spaces=lineup.spaces_of(next(iter(lineup.learning))) if lineup else probe.spaces
    )
    settings, preset_reason, guesses, may_choose_learners = settings_for(facts)
    if pick(EnvConfig, settings) != pick(EnvConfig, draft):  # The preset has a mask or a wrapper of its own.
        envs = envs_for(tasks, settings, with_state)
        probe = envs.probe(pick(RunConfig, settings), probe.restarts)
        lineup = _lineup(algorithm, probe, settings, given, stored)
    settings |= {
        "mask": probe.mask or settings["mask"],
        "wrappers": tuple(map(user_code.name_of, settings["wrappers"])),
    }

    step_bytes = 64 + 2 * sum(leaf.size * leaf.dtype.itemsize for leaf in probe.spaces[0].leaves)
    require_memory("a rollout", settings["rollout"] * settings["num_envs"] * step_bytes, "Lower rollout or num_envs")
    if peers.rank == 0:
        for text in [*probe.warnings, *guesses, *([] if resumed else probe.advice)]:
            warnings.warn(text, stacklevel=2)
    if resumed:
        learners = max(settings["workers"], 1) if algorithm.hogwild and not lineup else 1
        resumed = carried_over(resumed, settings, settings["num_envs"] * learners)
    setup = Setup(settings, preset_reason, algorithm, factory, envs, probe, resumed, initial, may_choose_learners)
    if lineup:
        return _with_teams(setup, lineup, given, facts)
    return replace(setup, resumed=resumed and one_policy(resumed), initial=initial and one_policy(initial))


def _lineup(
    algorithm: type[Algorithm], probe: Probe, settings: Settings, given: Settings, stored: Settings
) -> Lineup | None:
    asked = team_settings(algorithm, settings if probe.traits.names else {})
    if sight_of(algorithm) == "state" and not probe.traits.names:
        raise ValueError(f"{algorithm.__name__} sees the state of a game, and this env is no PettingZoo game")
    before = team_settings(algorithm, stored)["players"]
    players = remembered_players(before, asked["players"] if "players" in given or not stored else {})
    lineup = lineup_for(probe.traits, asked["teams"], players, asked["pool"])
    if not lineup.learning:
        raise ValueError("every team has a fixed player, so none would learn. To watch them play, use asyncrl eval.")
    return lineup if len(lineup.teams) > 1 or lineup.pool or sight_of(algorithm) != "obs" else None


def _with_teams(setup: Setup, lineup: Lineup, given: Settings, facts: Facts) -> Setup:
    """Each team has the preset that its own spaces call for, apart from the settings that concern the whole run."""
    algorithm, settings = setup.algorithm, dict(setup.settings)
    share = team_settings(algorithm, settings)["pool_share"]
    lineup = lineup.with_past(share, settings["num_envs"], facts.tasks)
    if lineup.players:
        settings["players"] = {team: name_of_player(player) for team, player in lineup.players.items()}
    before = list(setup.resumed.get("teams", ["one policy"])) if setup.resumed else None
    if before and before != list(lineup.learning) and len(before) + len(lineup.learning) > 2:
        text = f"the teams that learn are {', '.join(before)} in the checkpoint, and cannot be"
        raise ValueError(f"{text} {', '.join(lineup.learning)}. Start a new run from it with --init.")
    common = {key: settings[key] for each in (RunConfig, TrainerConfig, EnvConfig) for key in fields_in(each)}
    del common["preset"]
    own_given = {key: value for key, value in given.items() if key != "mask"}
    teams = {}
    for team in lineup.learning:
        resumed, initial = (each and one_policy(each, lineup.first_of(team)) for each in (setup.resumed, setup.initial))
        earlier = {name: each["settings"] for name, each in (("resumed", resumed), ("initial", initial)) if each}
        spaces = lineup.spaces_of(team)
        own = resolve(algorithm, own_given, facts._replace(spaces=spaces), other_fields=BUILT_IN_FIELDS, **earlier)
        values = own.values | common | {"mask": lineup.role_of(team).mask}
        probe = setup.probe._replace(spaces=spaces)
        each = replace(setup, settings=values, preset_reason=own.preset_reason, probe=probe, lineup=lineup, team=team)
        teams[team] = replace(each, resumed=resumed, initial=initial)
        for text in own.warnings if len(teams) > 1 else ():
            warnings.warn(text, stacklevel=2)
    return replace(setup, settings=settings, lineup=lineup, teams=teams)


def _check_machine(settings: Settings) -> None:
    if settings["tensorboard"] and not importlib.util.find_spec("tensorboard"):
        raise ValueError("tensorboard=true needs the tensorboard package: pip install tensorboard")
    if settings["device"].startswith("cuda") and not torch.backends.cuda.is_built():
        cuda.cuda_place(settings["device"])  # This raises. Where CUDA is built in, asking now would start it.
