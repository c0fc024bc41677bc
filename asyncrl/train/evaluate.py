"""Loading a trained policy, and scoring it over whole episodes: afterwards, or beside a run."""

import math
import os
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncrl.algos.algorithm import Algorithm
from asyncrl.core.checks import whole
from asyncrl.core.child import Worker
from asyncrl.core.group import Group
from asyncrl.core.host import cpu_count
from asyncrl.core.store import Store
from asyncrl.learning.device import CPU, Placement
from asyncrl.nets.encoders import Obs
from asyncrl.nets.native import lay_out
from asyncrl.nets.policy import Policy, State
from asyncrl.runs.checkpoint import Checkpoint, spaces_in
from asyncrl.runs.folder import PathLike, read_run
from asyncrl.runs.metrics import Episode, Row, episode_means
from asyncrl.sampler.collect import Collector
from asyncrl.sampler.factories import EnvLike
from asyncrl.sampler.pool import Pool
from asyncrl.settings.fields import pick
from asyncrl.settings.resolve import learners_in
from asyncrl.settings.schema import RunConfig
from asyncrl.torch import publish, pull, state_arrays
from asyncrl.train import user_code
from asyncrl.train.actor import Actor
from asyncrl.train.agent import build, host_state_restored
from asyncrl.train.envs import as_tasks, envs_for, normalizer_warnings, remembered, space_difference
from asyncrl.train.setup import Setup
from asyncrl.train.state import restore_policy
from asyncrl.train.user_code import Model

MOST_ENVS = 8  # It is fixed, so that a seed gives the same episodes on any machine.
MAX_EPISODE_STEPS = 50_000  # This is above Atari's own limit of 27,000.


def _agent(saved: Checkpoint, model: Model | str | None, algo: str | type[Algorithm] | None) -> Algorithm:
    settings = saved["settings"]
    algorithm = user_code.find_algorithm(algo or settings["algo"], stored=not algo)
    user_code.check_stored(settings, algorithm)
    factory = user_code.find_model(model, settings.get("model", ""), saved["own_model"])
    with host_state_restored():
        agent = build(algorithm, settings | {"native": False}, spaces_in(saved), factory, Placement())
        restore_policy(agent.policy, saved["agent"])
    lay_out(agent, for_kernel=False)
    return agent.eval()


def load(
    run: PathLike,
    *,
    checkpoint: str = "best",
    model: Model | str | None = None,
    algo: str | type[Algorithm] | None = None,
) -> Policy:
    """Returns a trained policy, on the CPU. It needs no simulator.

    Args:
        run: This is a run folder, or a checkpoint file.
        checkpoint: In a folder, the "best" checkpoint is read, or the "latest".
        model: Pass the run's own model again if it had one that cannot be found by its name.
        algo: Pass the run's own algorithm again if it cannot be found by its name.
    """
    return _agent(read_run(run, checkpoint), model, algo).policy


def evaluate(
    run: PathLike,
    *,
    episodes: int = 20,
    seed: int = 0,
    checkpoint: str = "best",
    deterministic: bool = True,
    env: EnvLike | Sequence[EnvLike] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    model: Model | str | None = None,
    workers: int | None = None,
    video: PathLike | None = None,
    algo: str | type[Algorithm] | None = None,
    wrappers: Sequence[str] | None = None,
    max_episode_steps: int = MAX_EPISODE_STEPS,
    callback: Callable[[dict[str, int]], object] | None = None,
) -> Row:
    """Plays whole episodes with a run's policy, on its own env with its own arguments and wrappers.

    The result has "episodes", "mean_return", "std_return", "mean_length", "returns", "cut" and any "info/..." keys.

    Args:
        run: This is a run folder, or a checkpoint file.
        episodes: This many episodes are shared out in advance over up to 8 envs. In a game each agent has its own
            episode, and the number is rounded up to whole games.
        seed: This seeds the envs, and the policy's sampling.
        checkpoint: In a folder, the "best" checkpoint is read, or the "latest".
        deterministic: The policy takes its best action if this is true, and otherwise samples one.
        env: This env, which must have the same spaces, replaces the run's. It is needed if that was a Python factory.
        env_kwargs: These arguments go on top of the run's own.
        model: Pass the run's own model again if it had one that cannot be found by its name.
        workers: This many processes step the envs. By default none of them holds more envs than one did in training.
        video: The first episode is recorded in this .mp4 or .gif file. The env must take render_mode="rgb_array".
        algo: Pass the run's own algorithm again if it cannot be found by its name.
        wrappers: These replace the run's own wrappers.
        max_episode_steps: An episode that gets this long is cut short, and counted in "cut".
        callback: Before each step, it gets a dict of the "episodes" and the "steps" so far.
    """
    episodes = whole("episodes", episodes)
    seed = whole("seed", seed, 0)
    saved = read_run(run, checkpoint)
    agent = _agent(saved, model, algo)
    config = pick(RunConfig, saved["settings"])
    if names := ", ".join(saved.get("attributes", {})):
        warnings.warn(f"the envs are scored without what the run's callback had set: {names}", stacklevel=2)
    kwargs = {**(env_kwargs or {}), **({"render_mode": "rgb_array"} if video else {})}
    given = {"env_kwargs": kwargs, "wrappers": [wrappers] if isinstance(wrappers, str) else wrappers}
    tasks, env_settings = remembered(saved["settings"], as_tasks(env), given)
    envs = envs_for(tasks, saved["settings"] | env_settings).capped(whole("max_episode_steps", max_episode_steps))
    most = _envs_to_a_process(config, agent.hogwild, learners_in(type(agent), saved["settings"]))
    count = min(episodes, max(MOST_ENVS // len(tasks), 1) * len(tasks), episodes if config.workers else most)
    if workers is None:
        workers = max(cpu_count(), math.ceil(count / most)) if config.workers else 0
    with host_state_restored(), ExitStack() as cleanup:
        pool = envs.open(count, whole("workers", workers, 0), seed=seed, stall_limit=config.stall_limit)
        cleanup.push(lambda kind, *_: pool.close(graceful=kind is None))
        if difference := space_difference((pool.observation_space, pool.action_space), spaces_in(saved), exact=True):
            raise ValueError(difference)
        for text in normalizer_warnings(pool):
            warnings.warn(text, stacklevel=2)
        writer = (
            cleanup.enter_context(_video_writer(Path(video), pool.metadata.get("render_fps", 30))) if video else None
        )

        def on_step(played: list[list[Episode]], steps: int) -> None:
            if writer and not played[0]:
                writer.append_data(pool.render_first())
            if callback:
                callback({"episodes": sum(map(len, played)), "steps": steps})

        return _play(agent.policy, pool, episodes, seed, deterministic, on_step)


def _video_writer(path: Path, fps: float) -> Any:
    if path.suffix not in (".mp4", ".gif"):
        raise ValueError(f"a video must be an .mp4 or a .gif file, got {path}")
    try:
        import imageio.v2 as imageio
    except ImportError:
        raise ValueError("a video needs imageio: pip install 'imageio[ffmpeg]'") from None
    timing: Any = {"fps": fps, "macro_block_size": 2} if path.suffix == ".mp4" else {"duration": 1000 / fps, "loop": 0}
    return imageio.get_writer(path, **timing)


def _envs_to_a_process(run: RunConfig, hogwild: bool, learners: int) -> int:
    """A process gets as many envs as it had in training, since a simulator may allow no more."""
    return run.num_envs if hogwild else math.ceil(run.num_envs / (learners if learners > 1 else max(run.workers, 1)))


def _play(
    policy: Policy,
    pool: Pool,
    episodes: int,
    seed: int,
    deterministic: bool,
    on_step: Callable[[list[list[Episode]], int], object] = lambda played, steps: None,
) -> Row:
    """Each env plays a fixed quota, since taking the first episodes to end would favour short ones.

    A game is played to its end, so that every agent counts. Before each step, `on_step` gets each env's episodes so
    far, and the steps that they have all taken.
    """

    def act(obs: Obs, state: State) -> tuple[Tensor, State, dict[str, Tensor]]:
        outputs, state = policy.predict(obs, state)
        return policy.distribution.mode(outputs) if deterministic else policy.distribution.sample(outputs)[0], state, {}

    agents = pool.traits.agents
    envs = pool.size // agents
    quotas = [agents * len(range(env, math.ceil(episodes / agents), envs)) for env in range(envs)]
    played: list[list[Episode]] = [[] for _ in quotas]
    playing = {env for env in range(envs) if quotas[env]}
    torch.default_generator.manual_seed(seed)
    actor = Actor(act, policy, Collector(pool, 1, 1.0), CPU)
    actor.collector.resume(seed)
    steps = 0
    while playing:
        on_step(played, steps)
        steps += pool.size
        actor.step(0)
        overdue = steps > pool.size * (pool.options.max_episode_steps or MAX_EPISODE_STEPS)
        at_an_end = set()
        for episode in actor.finish().episodes:
            env = int(episode["env"]) // agents
            if env in playing:
                played[env].append(episode)
                if agents == 1 or episode.get("game_over") or overdue:
                    at_an_end.add(env)
            elif overdue and pool.can_be_absent and (idle := [other for other in playing if not played[other]]):
                quotas[env] = len(played[env]) + sum(quotas[other] for other in idle)  # They may never join.
                playing = playing - set(idle) | {env}
        playing -= {env for env in at_an_end if len(played[env]) >= quotas[env]}
    kept = [episode for done in played for episode in done]
    returns = [episode["return"] for episode in kept]
    spread = {"std_return": float(np.std(returns)), "returns": returns}
    return {"episodes": len(kept), **episode_means(kept), **spread, "cut": sum(each.get("cut") == 1 for each in kept)}


def _keep_evaluating(setup: Setup, policy: Policy, store: Store, worker: Worker) -> None:
    os.nice(10)
    run = setup.run
    count = min(run.eval_episodes, MOST_ENVS, _envs_to_a_process(run, setup.algorithm.hogwild, setup.learners))
    version = 0
    with closing(setup.envs.capped(MAX_EPISODE_STEPS).open(count, 0, inside=worker)) as pool:
        while True:
            version = pull(store, policy, newer_than=version)
            scores = _play(policy, pool, run.eval_episodes, run.seed, deterministic=True)
            worker.send({"eval_return": scores["mean_return"]})
            time.sleep(run.log_seconds)


class BackgroundEvaluator:
    """A process of low priority scores the newest weights. The run never waits for it."""

    def __init__(self, setup: Setup, policy: Policy) -> None:
        self.policy = policy
        self.store = Store(state_arrays(policy))
        self.group = Group(partial(_keep_evaluating, setup, policy, self.store), 1, seed=setup.run.seed)

    def exchange(self, weights: dict[str, Tensor]) -> dict[str, float | None]:
        """Publishes the weights, and returns the newest score, if one has come."""
        self.policy.load_state_dict(weights)
        publish(self.store, self.policy)
        self.group.poll()
        return self.group.inbox[0].popleft() if self.group.inbox[0] else {}

    def close(self) -> None:
        self.group.close()
        self.store.close()
