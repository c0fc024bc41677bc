"""Other ways to step many envs, in steps a second. Pong is 84×84×4, skip 4, no sticky actions, up to 30 no-ops."""

import multiprocessing
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym

from asyncrl.core.host import cpu_count
from bench.envs import BATCHED, IN_PLACE, make, make_batch, random_actions
from bench.harness import Meter, meter


def _bare_envs(name: str, count: int) -> Callable[[], None]:
    envs, actions, over = [make(name) for _ in range(count)], random_actions(2, count), [False] * count
    for seed, env in enumerate(envs):
        env.reset(seed=seed)

    def step() -> None:  # a reset counts as a step, as it does in gymnasium's default mode
        for index, action in enumerate(next(actions)):
            if over[index]:
                envs[index].reset()
                over[index] = False
            else:
                _, _, terminated, truncated, _ = envs[index].step(action)
                over[index] = terminated or truncated

    return step


def _bare_batch(name: str, count: int) -> Callable[[], object]:
    envs, actions = make_batch(name, count), random_actions(2, count)
    envs.reset(seed=0)
    return lambda: envs.step(next(actions))


def _bare_emulators(name: str, count: int) -> Callable[[], None]:
    games: list[Any] = [gym.make(f"ale_py:{name}").unwrapped.ale for _ in range(count)]  # type: ignore[attr-defined]
    codes = games[0].getMinimalActionSet()
    actions = random_actions(len(codes), count)

    def step() -> None:
        for game, action in zip(games, next(actions), strict=True):
            for _ in range(4):
                game.act(codes[action])
            if game.game_over():
                game.reset_game()

    return step


def bare(name: str, count: int, together: bool = False, processes: int | None = None) -> Meter:
    """One process for each core, with no transport: the limit. `together` makes them all spin for the slowest."""
    context, cores = multiprocessing.get_context("fork"), min(processes or cpu_count(), count)
    start, rates = context.Barrier(cores + 1), context.SimpleQueue()

    done = context.RawArray("q", cores)

    def work(rank: int) -> None:
        build = _bare_emulators if "Pong" in name else _bare_batch if name in (BATCHED, IN_PLACE) else _bare_envs
        step = build(name, count // cores)

        def step_and_wait() -> None:
            step()
            done[rank] += 1
            while min(done[:]) < done[rank]:
                pass

        measure = meter(step_and_wait if together else step, count // cores)
        while True:
            done[rank] = 0
            start.wait()
            rate = measure()
            done[rank] = 2**62  # so that nobody waits for this one
            rates.put(rate)
            start.wait()

    def turn() -> float:
        start.wait()
        total = sum(rates.get() for _ in range(cores))
        start.wait()
        return total

    for rank in range(cores):
        context.Process(target=work, args=(rank,), daemon=True).start()
    return turn


def lockstep(envs: Any, count: int, choices: int = 2) -> Meter:
    actions = random_actions(choices, count)
    return meter(lambda: envs.step(next(actions)), count)


def gymnasium(kind: str, name: str, count: int) -> Meter:
    envs = getattr(gym.vector, kind)([partial(make, name)] * count, copy=False)
    envs.reset(seed=0)
    return lockstep(envs, count)


def pufferlib(name: str, count: int, workers: int, batch: int) -> Meter:
    from pufferlib import emulation, vector

    def creator(buf: Any = None, seed: int = 0) -> Any:
        return emulation.GymnasiumPufferEnv(env=make(name), buf=buf)

    options = {"num_envs": count, "num_workers": workers, "batch_size": batch, "overwork": True}
    envs = vector.make(creator, backend=vector.Multiprocessing, **options)
    envs.reset(seed=0)
    return lockstep(envs, batch)


def envpool(name: str, count: int, batch: int) -> Meter:
    import envpool

    same = {"repeat_action_probability": 0.0, "use_fire_reset": False} if "Pong" in name else {}
    envs = envpool.make_gymnasium(name, num_envs=count, batch_size=batch, num_threads=cpu_count(), **same)
    actions = random_actions(envs.action_space.n, batch)
    envs.async_reset()
    return meter(lambda: envs.send(next(actions), envs.recv()[-1]["env_id"]), batch)


def ale_vector(count: int, batch: int) -> Meter:
    from ale_py.vector_env import AtariVectorEnv

    envs = AtariVectorEnv("pong", count, batch_size=batch, num_threads=cpu_count(), use_fire_reset=False)
    envs.reset(seed=0)
    return lockstep(envs, batch, 6)
