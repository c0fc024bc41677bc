"""Resolving a run: from the user's arguments, a checkpoint and a look at one env, to all that training needs."""

import importlib.util
import os
import secrets
import warnings
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from asyncrl.algos.algorithm import Algorithm
from asyncrl.algos.foreign import refuse_foreign
from asyncrl.core.changes import Change
from asyncrl.core.host import bind
from asyncrl.core.shared.segment import require_memory
from asyncrl.core.spaces import Space
from asyncrl.devices import cuda
from asyncrl.devices.distributed import local_share, own_cores
from asyncrl.devices.peers import Peers
from asyncrl.runs.checkpoint import Checkpoint
from asyncrl.runs.curriculum import Curriculum
from asyncrl.runs.local import NAMES, RECORD, located
from asyncrl.runs.metrics import Restarts
from asyncrl.runs.plain import is_missing
from asyncrl.runs.teams import one_policy
from asyncrl.sampler.timing import Timing
from asyncrl.settings.fields import Settings, fields_in, pick
from asyncrl.settings.resolve import (
    Facts,
    cleaned,
    fields_for,
    in_hogwild_mode,
    is_stored,
    refuse_constants,
    resolve,
)
from asyncrl.settings.schema import ARGUMENTS, EnvConfig, RunConfig, TrainerConfig
from asyncrl.train import user_code
from asyncrl.train.agent import sight_of
from asyncrl.train.envs import (
    Envs,
    Probe,
    Tasks,
    as_tasks,
    envs_for,
    is_atari_game,
    own_threshold,
    space_difference,
)
from asyncrl.train.games.lineup import Lineup, lineup_for
from asyncrl.train.games.players import loaded, name_of_player, remembered_players
from asyncrl.train.resuming import carried_over, env_digest, refuse_missing, refuse_regrouping, remembered
from asyncrl.train.user_code import BUILT_IN_FIELDS, Model
from asyncrl.train.wrapping import with_wrapper_kwargs

LIMITS = {"steps", "time_limit", "target_return"}
UNNAMED = ":"  # It stands for an `eval_env` that cannot be imported.
VALIDATION_EPISODES = 20
OUR_PACKAGES = ("asyncrl.", "torch.nn.")


class TeamSetup(NamedTuple):
    """What one team's agent is built from."""

    settings: Settings
    preset_reason: str
    spaces: tuple[Space, Space]
    resumed: Checkpoint | None
    initial: Checkpoint | None
    has_new_std: bool  # The user's `action_std` replaces the standard deviation that the checkpoint has learnt.


@dataclass(frozen=True)
class Setup:
    """Any process that has this can build the run's envs and its agents."""

    settings: Settings
    chosen: frozenset[str]  # The user, a preset or the resumed run has given these settings.
    algorithm: type[Algorithm]
    model: Model | None
    envs: Envs
    probe: Probe
    resumed: Checkpoint | None
    teams: dict[str, TeamSetup]  # The teams that learn. A run without teams has one, named "".
    timing: Timing
    validation: Envs | None = None  # The background evaluation has these envs of its own.
    lineup: Lineup | None = None  # It is None if every slot goes to one policy, which sees only observations.

    @cached_property
    def run(self) -> RunConfig:
        return pick(RunConfig, self.settings)

    @property
    def is_hogwild(self) -> bool:
        return in_hogwild_mode(self.algorithm, self.settings, bool(self.lineup))

    @property
    def steps(self) -> int:
        """The steps that the run had taken before this call."""
        return self.resumed["monitor"]["steps"] if self.resumed else 0

    @cached_property
    def own_code(self) -> bool:
        """The user has given a model, or a method of the algorithm."""
        own_classes = (each for each in self.algorithm.__mro__[:-1] if not each.__module__.startswith(OUR_PACKAGES))
        return self.model is not None or any(hasattr(x, "__get__") for each in own_classes for x in vars(each).values())

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.probe.traits.observation_space[-1].shape if self.envs.options.game_state else ()  # type: ignore[index]

    @property
    def changes(self) -> list[Change]:
        """What a callback had done to the envs before the run was resumed."""
        return Curriculum(self.resumed.get("attributes", {}) if self.resumed else {}).changes

    def env_seed(self, env: int, steps: int) -> int:
        """The seed moves with the step count, so a resumed run sees new episodes.

        It stays within 31 bits, since envs hand it to `np.random.seed` and to C libraries.
        """
        return (self.run.seed * 1_000_003 + steps) % 2**30 + env * self.probe.agents

    def seats_of(self, team: str, envs: range, past: bool = False) -> np.ndarray:
        """Return [envs, agents] flags for the slots that a team plays itself, or that its `past` plays."""
        if not self.lineup:
            return np.ones((len(envs), self.probe.agents), bool)
        return self.lineup.seats_of(team, self.run.num_envs, past)[np.array(envs) % self.run.num_envs]


def resolve_setup(
    tasks: Tasks,
    asked: Settings,
    model: Model | str | None,
    resumed: Checkpoint | None,
    edits: Settings,
    initial: Checkpoint | None,
    peers: Peers,
    curriculum: bool | None,
    steered: bool = False,
) -> Setup:
    """`asked` is not checked yet. `edits` are the changes that the user has made to a resumed run's settings.toml.

    A run is `steered` if a callback can change its envs, whose own threshold then says nothing.
    """
    asked = located(asked, Path(os.devnull)) if RECORD in asked else dict(asked)  # as tomllib reads a run's settings
    stored = resumed["settings"] | edits if resumed else {}
    if saved := resumed or initial:
        named = asked | {"env": tasks or asked.get("env"), "model": model or asked.get("model")}
        user_code.refuse_unnamed(saved, named, NAMES if resumed else ["model"], edits)
    algorithm = user_code.algorithm_for(asked.pop("algo", None), resumed["settings"]["algo"] if resumed else "", edits)
    fields = BUILT_IN_FIELDS | fields_for(algorithm)
    refuse_foreign([*asked, *edits], fields)
    refuse_constants(asked, fields)
    asked = with_wrapper_kwargs(asked, stored)
    validation = asked.get("eval_env")
    if validation and not isinstance(validation, str):
        asked["eval_env"] = user_code.name_of(validation) or UNNAMED
    given = cleaned({name: x for name, x in asked.items() if name in ARGUMENTS or not is_missing(x)}, fields)
    tasks = tasks or as_tasks(given.get("env"))
    model = model or given.get("model")
    if saved:
        user_code.check_stored(saved["settings"], algorithm)
    stored_model = (stored if resumed else saved["settings"]).get("model", "") if saved else ""
    factory = user_code.find_model(model, stored_model, saved["own_model"] if saved else None)
    if resumed:
        edits = cleaned(with_wrapper_kwargs(edits, stored), fields)
        tasks, env_settings = remembered(resumed, tasks, given, edits)
        given = edits | given | env_settings
        if stored["default_target"] and given.keys() & LIMITS:  # The user's own limit replaces the env's threshold.
            given = {"target_return": None} | given | {"default_target": False}
    elif initial:
        given = cleaned(algorithm.fine_tuning, fields) | given
    refuse_missing(stored | asked | given)
    if not tasks:
        raise ValueError("an env is needed, such as CartPole-v1")
    names = tuple(map(user_code.name_of, tasks))
    given["env"] = "" if "" in names else names[0] if len(names) == 1 else names
    given["env_digest"] = env_digest(tasks)
    if "eval_env" in given:
        given["eval_env"] = user_code.name_of(given["eval_env"])
    given["algo"] = user_code.algorithm_name(algorithm)
    given["model"] = user_code.name_of(model) if model else stored_model

    # The preset depends on the spaces, and those on the settings that build the env. So a draft comes first.
    share = local_share()
    atari = is_atari_game(tasks, stored | given)
    may_take_gpu = not algorithm.hogwild and (stored | given).get("device", "auto") == "auto"
    gpu = atari and may_take_gpu and cuda.gpu_in_sight()
    facts = Facts(None, atari, len(tasks), factory is not None, own_cores(), peers.size, gpu, secrets.randbelow(2**31))
    facts = facts._replace(atari_id=atari)
    before, start = (each["settings"] if each else None for each in (resumed, initial))
    settings_for = partial(resolve, algorithm, given, resumed=before, initial=start, other_fields=BUILT_IN_FIELDS)
    draft, _, _, chosen = settings_for(facts)
    _check_machine(draft)
    if draft["seed"] == facts.random_seed:
        facts = facts._replace(random_seed=peers.agree(facts.random_seed, 2 * draft["stall_limit"]))
    if draft["pin"] and share.size > 1:
        bind(share.rank, share.size)
    earlier_restarts = resumed["restarts"] if resumed else 0
    with_state = sight_of(algorithm) == "state"
    envs = envs_for(tasks, draft, with_state)
    is_placed = {"workers", "pace"} <= chosen or draft["workers"] == 0 or draft["learners"] > 1
    restarts = Restarts(draft["max_restarts"], earlier_restarts)
    timed = not (is_placed or atari or draft["batched"])
    probe = envs.probe(pick(RunConfig, draft), restarts, is_new=not saved, timed=timed)
    timing = probe.timing
    facts = facts._replace(waits=timing.waits, uneven=bool(timing.unevenness))
    if probe.traits.atari and not atari:  # A factory has built a batch of Atari games.
        facts = facts._replace(atari=True, gpu=may_take_gpu and cuda.gpu_in_sight())
    lineup = _lineup(algorithm, probe, draft, given, stored)
    facts = facts._replace(
        teams=bool(lineup), spaces=lineup.spaces_of(next(iter(lineup.learning))) if lineup else probe.spaces
    )
    settings, preset_reason, guesses, chosen = settings_for(facts)
    if pick(EnvConfig, settings) != pick(EnvConfig, draft):  # The preset has a mask or a wrapper of its own.
        envs = envs_for(tasks, settings, with_state)
        probe = envs.probe(pick(RunConfig, settings), probe.restarts, is_new=not saved)
        lineup = _lineup(algorithm, probe, settings, given, stored)
    if resumed and settings["adapt_env"] and probe.mask != settings["mask"]:
        raise ValueError(f"the env now has a mask, {probe.mask}, and the run had none. Start a new run with --init.")
    settings |= {
        "mask": probe.mask,
        "wrappers": tuple(map(user_code.name_of, settings["wrappers"])),
    }

    if not (resumed or steered or given.keys() & LIMITS or "target_return" in chosen):
        threshold = own_threshold(tasks, settings)
        settings |= {"target_return": threshold, "default_target": threshold is not None}
    step_bytes = 64 + 2 * sum(leaf.size * leaf.dtype.itemsize for leaf in probe.spaces[0].leaves)
    require_memory("a rollout", settings["rollout"] * settings["num_envs"] * step_bytes, "Lower rollout or num_envs")
    if peers.rank == 0:
        for text in guesses:
            warnings.warn(text, stacklevel=2)
    if resumed:
        refuse_regrouping(resumed, lineup, probe.traits.names)
        resumed = carried_over(resumed, settings, curriculum)
    validation_envs = _validation_envs(validation, tasks, settings, probe, with_state)
    if validation_envs:
        settings["eval_episodes"] = settings["eval_episodes"] or VALIDATION_EPISODES
    setup = Setup(settings, chosen, algorithm, factory, probe.envs, probe, resumed, {}, timing, validation_envs)
    if lineup:
        return _with_teams(setup, lineup, initial, given, facts)
    return replace(setup, teams={"": _team(settings, preset_reason, probe.spaces, given, resumed, initial)})


def _validation_envs(given: Any, tasks: Tasks, settings: Settings, probe: Probe, with_state: bool) -> Envs | None:
    """Return the envs of `eval_env` and `eval_env_kwargs`, once one of them has shown that it has the run's spaces."""
    name, kwargs = settings["eval_env"], settings["eval_env_kwargs"]
    if not (name or kwargs):
        return None
    if name == UNNAMED and not callable(given):
        raise ValueError("this run's eval_env was made in Python: pass it again as eval_env=")
    if name:
        tasks = [given if callable(given) else user_code.from_main(name)]
    is_same = name in ("", settings["env"])
    envs = envs_for(
        tasks, settings | {"env_kwargs": {**(settings["env_kwargs"] if is_same else {}), **kwargs}}, with_state
    )
    found = envs.probe(pick(RunConfig, settings), Restarts(0, 0), is_new=False)
    if difference := space_difference(found.spaces, probe.spaces, exact=True):
        raise ValueError(f"eval_env must have the spaces of the run's env: {difference.replace('checkpoint', 'run')}")
    return found.envs


def _team(
    settings: Settings,
    preset_reason: str,
    spaces: tuple[Space, Space],
    given: Settings,
    resumed: Checkpoint | None,
    initial: Checkpoint | None,
) -> TeamSetup:
    """A resume, or a run's settings in full, may repeat the first `action_std` without asking for it anew."""
    resumed, initial = (each and one_policy(each) for each in (resumed, initial))
    saved = resumed or (initial if is_stored(given) else None)
    has_new_std = "action_std" in given and not (saved and saved["settings"]["action_std"] == given["action_std"])
    return TeamSetup(settings, preset_reason, spaces, resumed, initial, has_new_std)


def _lineup(
    algorithm: type[Algorithm], probe: Probe, settings: Settings, given: Settings, stored: Settings
) -> Lineup | None:
    asked = pick(EnvConfig, settings if probe.traits.names else {})
    if sight_of(algorithm) == "state" and not probe.traits.names:
        raise ValueError(f"{algorithm.__name__} sees the state of a game, and this env is no PettingZoo game")
    players = remembered_players(
        stored.get("players", {}), dict(asked.players) if "players" in given or not stored else {}
    )
    lineup = lineup_for(probe.traits, asked.teams, players, asked.pool)
    if not lineup.learning:
        raise ValueError("every team has a fixed player, so none would learn. To watch them play, use asyncrl eval.")
    return lineup if len(lineup.teams) > 1 or lineup.pool or sight_of(algorithm) != "obs" else None


def _with_teams(setup: Setup, lineup: Lineup, started_from: Checkpoint | None, given: Settings, facts: Facts) -> Setup:
    """Each team has the preset that its own spaces call for, apart from the settings that concern the whole run."""
    algorithm, settings = setup.algorithm, dict(setup.settings)
    lineup = lineup.with_past(settings["pool_share"], settings["num_envs"], facts.tasks)
    if lineup.players:
        settings["players"] = {team: name_of_player(player) for team, player in lineup.players.items()}
    seats = {team: (team, lineup.first_of(team), lineup.role_of(team)) for team in lineup.players}
    lineup = replace(lineup, players={team: loaded(player, *seats[team]) for team, player in lineup.players.items()})
    common = {key: settings[key] for each in (RunConfig, TrainerConfig, EnvConfig) for key in fields_in(each)}
    del common["preset"]
    own_given = {key: value for key, value in given.items() if key != "mask"}
    teams = {}
    for team in lineup.learning:
        resumed, initial = (each and one_policy(each, lineup.first_of(team)) for each in (setup.resumed, started_from))
        earlier = {name: each["settings"] for name, each in (("resumed", resumed), ("initial", initial)) if each}
        spaces = lineup.spaces_of(team)
        own = resolve(algorithm, own_given, facts._replace(spaces=spaces), other_fields=BUILT_IN_FIELDS, **earlier)
        values = own.values | common | {"mask": lineup.role_of(team).mask}
        teams[team] = _team(values, own.preset_reason, spaces, given, resumed, initial)
        for text in own.warnings if len(teams) > 1 else ():
            warnings.warn(text, stacklevel=2)
    return replace(setup, settings=settings, lineup=lineup, teams=teams)


def _check_machine(settings: Settings) -> None:
    if settings["tensorboard"] and not importlib.util.find_spec("tensorboard"):
        raise ValueError("tensorboard=true needs the tensorboard package: pip install tensorboard")
    if settings["device"].startswith("cuda") and not torch.backends.cuda.is_built():
        cuda.cuda_place(settings["device"])  # This raises. Where CUDA is built in, asking now would start it.
