"""Loading a trained policy, and scoring it."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from asyncrl.algos.inputs import nested
from asyncrl.algos.policy import Policy
from asyncrl.core.checks import whole
from asyncrl.core.host import cpu_count
from asyncrl.sampler.collect import Collector
from asyncrl.sampler.factories import EnvLike
from asyncrl.sampler.pool import Pool
from asyncrl.train import checkpoint as files
from asyncrl.train.agent import Model, build_policy
from asyncrl.train.envs import spaces_of, training_factory
from asyncrl.train.folder import PathLike, checkpoint_path
from asyncrl.train.guest import borrowed
from asyncrl.train.monitor import episode_means
from asyncrl.train.plan import require_model, require_same_spaces
from asyncrl.train.settings import Settings

MAX_ENVS = 8  # fixed, so that a seed gives the same episodes on any machine


def _policy(saved: files.Checkpoint, model: Model | None) -> Policy:
    require_model(saved, model)
    with borrowed():
        policy = build_policy(saved["spaces"], Settings(**saved["settings"]), model)
        policy.load_state_dict(saved["agent"]["policy"])
    return policy.eval()


def load(run: PathLike, *, checkpoint: str = "best", model: Model | None = None) -> Policy:
    """The policy of a run folder, or of a checkpoint file, on the CPU. It needs no simulator.

    `checkpoint` is "best" or "latest". A run that was given a `model` needs the same one here.
    """
    return _policy(files.read(checkpoint_path(run, checkpoint)), model)


def play(policy: Policy, pool: Pool, episodes: int, seed: int, deterministic: bool, film: Any = None) -> dict[str, Any]:
    """Each env plays a fixed quota. Taking the first episodes to end would favour short ones."""
    quotas = [len(range(env, episodes, pool.size)) for env in range(pool.size)]
    played: list[list[dict[str, float]]] = [[] for _ in quotas]
    states = torch.zeros(pool.size, policy.state_size)
    policy._rng = np.random.default_rng(seed)

    def act(obs: list[np.ndarray], columns: Any, first: np.ndarray, t: int) -> Any:
        state = states[columns] * torch.from_numpy(~first[:, None]) if policy.state_size else None
        mask = obs[-1] if policy.mask_source else None
        actions, state = policy.act(nested(policy.space, iter(obs)), state, mask, deterministic)
        if state is not None:
            states[columns] = state
        return [actions], {}

    collector = Collector(pool, 1, 1.0, keep_obs=False)
    collector.resume(seed)
    while any(len(done) < quota for done, quota in zip(played, quotas, strict=True)):
        if film and not played[0]:
            film.append_data(pool.ask("render_first", lambda first, end: (first == 0,))[0])
        for episode in collector.rollout(act).episodes:
            played[int(episode["env"])].append(episode)
    kept = [episode for done, quota in zip(played, quotas, strict=True) for episode in done[:quota]]
    returns = [episode["return"] for episode in kept]
    return {"episodes": len(kept), **episode_means(kept), "std_return": float(np.std(returns)), "returns": returns}


def evaluate(
    run: PathLike,
    *,
    episodes: int = 20,
    seed: int = 0,
    checkpoint: str = "best",
    deterministic: bool = True,
    env: EnvLike | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    model: Model | None = None,
    workers: int | None = None,
    video: PathLike | None = None,
) -> dict[str, Any]:
    """Plays whole episodes with a run's policy.

    Returns "episodes", "mean_return", "std_return", "mean_length", "returns" and the run's own "info/..." keys.

    Args:
        run: a run folder, or a checkpoint file.
        episodes: how many; they are shared out over up to 8 envs in advance.
        seed: of the envs, and of the policy's sampling.
        checkpoint: "best" or "latest".
        deterministic: takes the best action; False samples.
        env: another env with the same spaces. Needed if the run's was a Python factory.
        env_kwargs: on top of the run's own.
        model: the one that the run was given, if any.
        workers: as in `make_vec`.
        video: an .mp4 or .gif file for the first episode. The env must take render_mode="rgb_array".
    """
    episodes, seed = whole("episodes", episodes), whole("seed", seed, 0)
    saved = files.read(checkpoint_path(run, checkpoint))
    policy, s = _policy(saved, model), Settings(**saved["settings"])
    if not (env or s.env):
        raise ValueError("this run's env was made in Python: pass it again as env=")
    kwargs = {**s.env_kwargs, **(env_kwargs or {}), **({"render_mode": "rgb_array"} if video else {})}
    factories = [training_factory(env or s.env, replace(s, env_kwargs=kwargs))] * min(episodes, MAX_ENVS)
    workers = cpu_count() if workers is None else whole("workers", workers, 0)
    with borrowed(), ExitStack() as cleanup:
        pool = Pool(factories, workers, len(factories), seed=seed, strict=True, stall_limit=s.stall_limit)
        cleanup.push(lambda kind, *_: pool.close(patient=kind is None))
        require_same_spaces(spaces_of(pool, s), saved)
        film = cleanup.enter_context(_film(Path(video), pool.traits.metadata.get("render_fps", 30))) if video else None
        return play(policy, pool, episodes, seed, deterministic, film)


def _film(path: Path, fps: float) -> Any:
    if path.suffix not in (".mp4", ".gif"):
        raise ValueError(f"a video must be an .mp4 or a .gif file, got {path}")
    try:
        import imageio.v2 as imageio
    except ImportError:
        raise ValueError("a video needs imageio: pip install 'imageio[ffmpeg]'") from None
    pace: Any = {"fps": fps, "macro_block_size": 2} if path.suffix == ".mp4" else {"duration": 1000 / fps, "loop": 0}
    return imageio.get_writer(path, **pace)
