"""Loading a trained policy, and scoring it over whole episodes: afterwards, or beside a run."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from asyncrl.algos.algorithm import Algorithm
from asyncrl.core.changes import Change
from asyncrl.core.checks import whole
from asyncrl.core.host import cpu_count
from asyncrl.core.processes.child import Worker, dumps
from asyncrl.core.processes.group import Group
from asyncrl.nets.policy import Policy
from asyncrl.runs.checkpoint import Checkpoint, spaces_in
from asyncrl.runs.curriculum import Curriculum, Entry, stored_changes
from asyncrl.runs.folder import PathLike, read_run
from asyncrl.runs.metrics import Row
from asyncrl.runs.recorder import Recorder
from asyncrl.runs.redaction import hidden_in_errors
from asyncrl.runs.teams import one_policy, selected, split
from asyncrl.sampler.backends.slots import Traits
from asyncrl.sampler.factories import EnvLike
from asyncrl.settings.fields import Settings, pick
from asyncrl.settings.schema import EnvConfig, RunConfig
from asyncrl.train import env_statistics
from asyncrl.train.agent import host_state_restored
from asyncrl.train.envs import Tasks, as_tasks, envs_for, space_difference
from asyncrl.train.games.lineup import Lineup, lineup_for
from asyncrl.train.games.matches import Referee
from asyncrl.train.games.players import PlayerLike, remembered_players
from asyncrl.train.resuming import refuse_missing, remembered, same_task
from asyncrl.train.saving import checkpoint_in, saved_policy
from asyncrl.train.setup import Setup
from asyncrl.train.state import from_bytes, restore_policy, to_bytes
from asyncrl.train.user_code import Model, name_of, refuse_unnamed
from asyncrl.train.wrapping import with_wrapper_kwargs

MOST_ENVS = 8  # It is fixed, so that a seed gives the same episodes on any machine.
MAX_EPISODE_STEPS = 50_000  # This is above Atari's own limit of 27,000.


def load(
    run: PathLike,
    *,
    checkpoint: str = "latest",
    model: Model | str | None = None,
    algo: str | type[Algorithm] | None = None,
    team: str | None = None,
) -> Policy:
    """Return a trained policy, on the CPU. It needs no simulator.

    Args:
        run: A run folder, or a checkpoint file.
        checkpoint: The checkpoint to read in a folder: "latest" or "best".
        model: The run's own model, if it cannot be found by its name.
        algo: The run's own algorithm, if it cannot be found by its name.
        team: If several teams have learnt, the one whose policy is wanted, or one of its agents.
    """
    saved = read_run(run, checkpoint)
    return saved_policy(selected(saved, team) if team else one_policy(saved), model, algo)


def evaluate(
    run: PathLike | Policy,
    *,
    episodes: int = 20,
    seed: int = 0,
    checkpoint: str = "latest",
    deterministic: bool | None = None,
    env: EnvLike | Sequence[EnvLike] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    model: Model | str | None = None,
    workers: int | None = None,
    video: PathLike | None = None,
    algo: str | type[Algorithm] | None = None,
    wrappers: Sequence[str | Callable[..., Any]] | None = None,
    max_episode_steps: int = MAX_EPISODE_STEPS,
    callback: Callable[[dict[str, int]], object] | None = None,
    against: PlayerLike | None = None,
    players: Mapping[str, PlayerLike] | None = None,
    curriculum: bool | None = None,
) -> Row:
    """Play whole episodes with a run's policy, on its own env with its own arguments and wrappers.

    The result has "episodes", "mean_return", "std_return", "mean_length", "returns", "cut", any "info/..." keys, and
    in "actions" how the policy acted: "sampled", "greedy" or "mean". A game adds each "TEAM/mean_return". A match adds
    "wins", "draws", "losses", "win_rate", in which a draw counts as half, and its 95% "interval" from the
    "independent_games".

    Args:
        run: A run folder, a checkpoint file, or a `Policy`.
        episodes: Episodes to play. A game counts as one, with the mean of its agents. A match has half on each side.
        seed: Seed of the envs, and of the policy's sampling.
        checkpoint: The checkpoint to read in a folder: "latest" or "best".
        deterministic: True for the best action, and False to sample one. By default a policy acts as it learnt to:
            probabilities over discrete actions are sampled, Q-values are greedy, and a Box takes the mean.
        env: An env with the same spaces, in place of the run's. It is needed if that has no name.
        env_kwargs: Arguments on top of the run's own.
        model: The run's own model, if it cannot be found by its name.
        workers: Processes that step the envs. By default none of them holds more envs than one did in training.
        video: An .mp4 or .gif file for the first episode. The env must take render_mode="rgb_array".
        algo: The run's own algorithm, if it cannot be found by its name.
        wrappers: Wrappers in place of the run's own.
        max_episode_steps: The length at which an episode is cut short, and counted in "cut".
        callback: A function that gets a dict of the "episodes" and the "steps" so far, before each step.
        against: The opponent in a match: anything that `players` takes.
        players: The player of each of these teams or agents: "random", a run folder, a checkpoint, a `Policy` or a
            function. The run's other fixed players stay.
        curriculum: Whether to repeat what the run's callback did to its envs. It is repeated by default, but this must
            be given if the envs differ, a value could not be stored, or another user's run would call a method.
    """
    episodes = whole("episodes", episodes)
    seed = whole("seed", seed, 0)
    saved = checkpoint_in(run, checkpoint)
    refuse_unnamed(saved, {"env": env, "wrappers": wrappers, "players": players}, ("env", "wrappers", "players"), {})
    policy = saved_policy(selected(saved, next(iter(saved["teams"]))) if "teams" in saved else saved, model, algo)
    config = pick(RunConfig, saved["settings"])
    kwargs = {**(env_kwargs or {}), **({"render_mode": "rgb_array"} if video else {})}
    given = with_wrapper_kwargs({"env_kwargs": kwargs, "wrappers": wrappers}, saved["settings"])
    tasks, env_settings = remembered(saved, as_tasks(env), given, {})
    refuse_missing(env_settings)
    envs = envs_for(tasks, saved["settings"] | env_settings).capped(whole("max_episode_steps", max_episode_steps))
    most = _envs_to_a_process(saved["settings"])
    changes = Curriculum(stored_changes(saved, curriculum, _is_own_task(saved, tasks, env_settings))).changes
    count, episodes = _envs_and_episodes(
        episodes, len(tasks), MOST_ENVS * len(tasks) if config.workers else most, changes
    )
    if workers is None:
        workers = max(cpu_count(), math.ceil(count / most)) if config.workers or count > most else 0
    with hidden_in_errors(env_settings), host_state_restored(), ExitStack() as cleanup:
        pool = envs.open(count, whole("workers", workers, 0), seed=seed, stall_limit=config.stall_limit)
        cleanup.push(lambda kind, *_: pool.close(graceful=kind is None))
        is_game = bool(pool.traits.names)
        if (against is not None or players) and not is_game:
            raise ValueError("another player needs a PettingZoo game, and this env is none")
        spaces = pool.observation_space, pool.action_space
        if not is_game and (difference := space_difference(spaces, spaces_in(saved), exact=True)):
            raise ValueError(difference)
        pool.redo(changes)
        env_statistics.compare(env_statistics.statistics_of(policy), pool.traits.normalizers)
        env_statistics.hand_out(policy, pool, freeze=True)
        writer = (
            cleanup.enter_context(_video_writer(Path(video), pool.metadata.get("render_fps", 30))) if video else None
        )

        def on_step(played: int, steps: int, in_first: bool) -> None:
            if writer and in_first:
                writer.append_data(pool.render_first())
            if callback:
                callback({"episodes": played, "steps": steps})

        def policy_of(name: str) -> Policy:
            return saved_policy(one_policy(saved, name), model, algo) if "teams" in saved else policy

        lineup = _lineup(
            pool.traits, pick(EnvConfig, saved["settings"] if is_game else {}), players or {}, against is not None
        )
        is_paced = saved["settings"]["pace"] == "own" and not video
        referee = Referee(pool, lineup, policy_of, deterministic, on_step, is_paced)
        return referee.scores(episodes, seed) if against is None else referee.match(against, episodes, seed)


def _is_own_task(saved: Checkpoint, tasks: Tasks, env_settings: Settings) -> bool:
    """A factory that has no name stands for the run's own."""
    before, names = saved["settings"], tuple(map(name_of, tasks))
    now: Settings = before | env_settings | ({"env": names} if before["env"] and all(names) else {})
    drawn = ({**each, "env_kwargs": {**each["env_kwargs"], "render_mode": ""}} for each in (before, now))
    return same_task(*drawn)


def _envs_and_episodes(episodes: int, tasks: int, most: int, changes: list[Change]) -> tuple[int, int]:
    """If a callback has given the envs different values, each of those plays equally often."""
    if lengths := [len(each.value) for each in changes if each.by_env and len(set(map(repr, each.value))) > 1]:
        return max(lengths), max(lengths) * math.ceil(episodes / max(lengths))
    return min(episodes, max(MOST_ENVS // tasks, 1) * tasks, most), episodes


def _video_writer(path: Path, fps: float) -> Any:
    if path.suffix not in (".mp4", ".gif"):
        raise ValueError(f"a video must be an .mp4 or a .gif file, got {path}")
    try:
        import imageio.v2 as imageio
    except ImportError:
        raise ValueError("a video needs imageio: pip install 'imageio[ffmpeg]'") from None
    timing: Any = {"fps": fps, "macro_block_size": 2} if path.suffix == ".mp4" else {"duration": 1000 / fps, "loop": 0}
    return imageio.get_writer(path, **timing)


def _envs_to_a_process(settings: Settings) -> int:
    """A process gets no more envs than it had in training, since a simulator may allow no more."""
    run, learners = pick(RunConfig, settings), settings.get("learners", 1)
    return math.ceil(run.num_envs / (learners if learners > 1 else max(run.workers, 1)))


def _lineup(traits: Traits, stored: EnvConfig, players: Mapping[str, PlayerLike], is_match: bool) -> Lineup:
    """In a match, the run takes the sides that its fixed players had too, if it can."""
    if is_match and (lineup := lineup_for(traits, stored.teams, players)).sides():
        return lineup
    return lineup_for(traits, stored.teams, remembered_players(dict(stored.players), dict(players)))


def _keep_evaluating(setup: Setup, most: int, policies: dict[str, Policy], worker: Worker) -> None:
    os.nice(10)
    run, envs = setup.run, (setup.validation or setup.envs).capped(MAX_EPISODE_STEPS)
    lineup = setup.lineup or lineup_for(setup.probe.traits, (), {})
    own = dict(zip(map(lineup.first_of, lineup.learning), policies.values(), strict=True))
    # More workers than cores are for envs that wait, and those may as well wait side by side.
    at_once = max(most, MOST_ENVS) if run.workers > cpu_count() else most
    is_paced = setup.settings["pace"] == "own"
    opened = 0
    worker.send({})
    while True:
        steps, weights, changes, news = worker.channel.recv()
        count, episodes = _envs_and_episodes(run.eval_episodes, len(envs.factories), at_once, changes)
        if count > opened:
            workers = math.ceil(count / most) if count > most else 0
            pool = envs.open(count, workers, inside=worker, seed=run.seed, stall_limit=run.stall_limit)
            worker.cleanup.callback(pool.close)
            opened, news = count, changes
        pool.redo(news)
        pool.changes = changes
        for team, state in split(from_bytes(weights), policies).items():
            restore_policy(policies[team], state)
            env_statistics.hand_out(policies[team], pool, freeze=True)
        scores = Referee(pool, lineup, own.__getitem__, None, is_paced=is_paced).scores(episodes, run.seed)
        worker.send({"eval_return": scores["mean_return"], "eval_steps": steps})


class BackgroundEvaluator:
    """A process of low priority scores the newest weights. The run waits only for the score of its last."""

    def __init__(self, setup: Setup, recorder: Recorder, policies: dict[str, Policy]) -> None:
        self.recorder = recorder
        self._validates = setup.validation is not None  # Its envs are then no part of a curriculum.
        self._made: dict[Entry, int] = {}  # Its envs have had these changes, and this many calls of each.
        task = partial(_keep_evaluating, setup, _envs_to_a_process(recorder.header.settings), policies)
        self.group = Group(task, 1, seed=setup.run.seed, stall=setup.run.stall_limit)

    def exchange(self, timeout: float = 0) -> bool:
        """If a score has come, log it and hand over the newest weights. Return whether it had."""
        self.group.poll(timeout)
        if not self.group.inbox[0]:
            return False
        scores = self.group.inbox[0].popleft()
        self.recorder.add_to_row(scores)
        if self._validates:
            self.recorder.validated(scores.get("eval_return"))
        curriculum, made = Curriculum({}) if self._validates else self.recorder.curriculum, self._made
        self._made = {entry: entry.change.calls for entry in curriculum.entries}
        news = [x.change._replace(calls=n - made.get(x, 0)) for x, n in self._made.items() if made.get(x) != n]
        weights = to_bytes(self.recorder.state_to_score())
        self.group.send(0, dumps((self.recorder.metrics.steps, weights, curriculum.changes, news)))
        return True

    def score_last(self, is_wanted: Callable[[], bool]) -> None:
        """Wait for the evaluation under way, and then for that of the last weights."""
        for _ in range(2):
            while is_wanted() and not self.exchange(0.1):
                pass
        if self._validates:
            self.recorder.save()

    def close(self) -> None:
        self.group.close()
