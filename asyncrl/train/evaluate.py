"""Loading a trained policy, and scoring it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from asyncrl.algos.algorithm import Algorithm
from asyncrl.core.checks import whole
from asyncrl.core.fields import pick
from asyncrl.core.host import cpu_count
from asyncrl.nets.policy import Policy
from asyncrl.runs import checkpoint as files
from asyncrl.runs.folder import PathLike, checkpoint_path
from asyncrl.sampler.factories import EnvLike
from asyncrl.train import envs, state, user_code
from asyncrl.train.guest import borrowed
from asyncrl.train.plan import build, spaces_in
from asyncrl.train.scoring import MAX_EPISODE_STEPS, MOST_ENVS, envs_to_a_process, play
from asyncrl.train.settings import RunConfig
from asyncrl.train.user_code import Model


def _algorithm(saved: files.Checkpoint, model: Model | str | None, algo: str | type[Algorithm] | None) -> Algorithm:
    settings = saved["settings"]
    kind = user_code.find_algorithm(algo or settings["algo"], stored=not algo)
    found = user_code.find_model(model, settings.get("model", ""), saved["own_model"])
    with borrowed():
        algorithm = build(kind, settings, spaces_in(saved), found)
        state.restore(algorithm, saved["agent"], weights_only=True)
    return algorithm.eval()


def load(
    run: PathLike,
    *,
    checkpoint: str = "best",
    model: Model | str | None = None,
    algo: str | type[Algorithm] | None = None,
) -> Policy:
    """A trained policy, on the CPU. It needs no simulator.

    Args:
        run: a run folder, or a checkpoint file.
        checkpoint: "best" or "latest".
        model: the run's own, if it had one that cannot be found by its name.
        algo: likewise.
    """
    return _algorithm(files.read(checkpoint_path(run, checkpoint)), model, algo).policy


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
) -> dict[str, Any]:
    """Plays whole episodes with a run's policy, on its own env with its own arguments and wrappers.

    Returns "episodes", "mean_return", "std_return", "mean_length", "returns", "cut" and the run's "info/..." keys.

    Args:
        run: a run folder, or a checkpoint file.
        episodes: how many; they are shared out over up to 8 envs in advance.
        seed: of the envs, and of the policy's sampling.
        checkpoint: "best" or "latest".
        deterministic: takes the best action; False samples.
        env: another env with the same spaces. Needed if the run's was a Python factory.
        env_kwargs: on top of the run's own.
        model: the run's own, if it had one that cannot be found by its name.
        workers: processes. By default none holds more envs than one did in training.
        video: an .mp4 or .gif file for the first episode. The env must take render_mode="rgb_array".
        algo: the run's own, if it cannot be found by its name.
        wrappers: in place of the run's own.
        max_episode_steps: an episode that gets this long is cut short, and counted in "cut".
        callback: gets the "episodes" and "steps" so far, before each step.
    """
    episodes, seed = whole("episodes", episodes), whole("seed", seed, 0)
    saved = files.read(checkpoint_path(run, checkpoint))
    algorithm, config = _algorithm(saved, model, algo), pick(RunConfig, saved["settings"])
    kwargs = {**(env_kwargs or {}), **({"render_mode": "rgb_array"} if video else {})}
    given = {"env_kwargs": kwargs, "wrappers": [wrappers] if isinstance(wrappers, str) else wrappers}
    tasks, remembered = envs.remembered(saved["settings"], envs.as_tasks(env), given)
    own_envs = envs.envs_for(tasks, saved["settings"] | remembered).capped(
        whole("max_episode_steps", max_episode_steps)
    )
    most = envs_to_a_process(config, algorithm.hogwild)
    count = min(
        episodes, max(MOST_ENVS // len(tasks), 1) * len(tasks), MOST_ENVS * len(tasks) if config.workers else most
    )
    if workers is None:
        workers = max(cpu_count(), -(-count // most)) if config.workers else 0
    with borrowed(), ExitStack() as cleanup:
        pool = own_envs.open(count, whole("workers", workers, 0), seed=seed, stall_limit=config.stall_limit)
        cleanup.push(lambda kind, *_: pool.close(graceful=kind is None))
        if difference := envs.difference((pool.observation_space, pool.action_space), spaces_in(saved), exact=True):
            raise ValueError(difference)
        film = cleanup.enter_context(_film(Path(video), pool.metadata.get("render_fps", 30))) if video else None

        def on_step(played: list[list[dict[str, float]]], steps: int) -> None:
            if film and not played[0]:
                film.append_data(pool.render_first())
            if callback:
                callback({"episodes": sum(map(len, played)), "steps": steps})

        return play(algorithm.policy, pool, episodes, seed, deterministic, on_step)


def _film(path: Path, fps: float) -> Any:
    if path.suffix not in (".mp4", ".gif"):
        raise ValueError(f"a video must be an .mp4 or a .gif file, got {path}")
    try:
        import imageio.v2 as imageio
    except ImportError:
        raise ValueError("a video needs imageio: pip install 'imageio[ffmpeg]'") from None
    pace: Any = {"fps": fps, "macro_block_size": 2} if path.suffix == ".mp4" else {"duration": 1000 / fps, "loop": 0}
    return imageio.get_writer(path, **pace)
