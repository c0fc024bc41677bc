"""How fast envs are stepped, and what that costs in memory and in idle time."""

import time
from functools import partial
from pathlib import Path
from typing import Any

import asyncrl
from asyncrl.core.host import cpu_count
from bench.chart import draw
from bench.envs import BATCHED, IN_PLACE, make, make_batch, random_actions
from bench.harness import Meter, Table, meter
from bench.peers import samplers as peers

PONG = "PongNoFrameskip-v4"
GYMNASIUM = ("SyncVectorEnv", "AsyncVectorEnv")


def ours(name: str, count: int, **options: Any) -> Meter:
    build = partial(asyncrl.make_atari, name) if name == PONG else partial(asyncrl.make_vec, partial(make, name))
    if name in (BATCHED, IN_PLACE):
        build = partial(asyncrl.make_vec, partial(make_batch, name), batched=True)
    envs = build(num_envs=count, **options)
    choices = envs.single_action_space.n
    if envs.batch_size == count:
        envs.reset(seed=0)
        return peers.lockstep(envs, count, choices)
    actions = random_actions(choices, envs.batch_size)
    envs.async_reset(seed=0)
    envs.get_attr("render_mode")  # waits for the resets
    return meter(lambda: envs.send(next(actions), envs.recv()[-1]), envs.batch_size)


def python_peers(name: str) -> dict[str, Any]:
    spare, cores = 2 ** (max(cpu_count() - 1, 1).bit_length() - 1), 2 ** (min(cpu_count(), 32).bit_length() - 1)
    return {
        **{kind: partial(peers.gymnasium, kind, name, 64) for kind in GYMNASIUM},
        "pufferlib-core, a core to spare": partial(peers.pufferlib, name, 64, min(spare, 64), 64),
        "pufferlib-core, half batches": partial(peers.pufferlib, name, 64, max(cores, 2), 32),
    }


def cartpole() -> Table:
    name = "CartPole-v1"
    trials = {
        "asyncrl step": partial(ours, name, 64),
        "asyncrl send/recv": partial(ours, name, 64, batch_size=32),
        "bare": partial(peers.bare, name, 64),
        "bare, in lockstep": partial(peers.bare, name, 64, True),
        **python_peers(name),
        "EnvPool (its own C++ CartPole)": partial(peers.envpool, name, 64, 32),
    }
    table = Table("CartPole-v1, 64 envs: steps/s", trials, 31)
    table.ratio("asyncrl step", ["bare, in lockstep"])
    for way in ("asyncrl step", "asyncrl send/recv"):
        table.ratio(way, ["AsyncVectorEnv"], 15)
        table.ratio(way, ["bare"], 0.85)
        table.ratio(way, [*GYMNASIUM, "pufferlib"], 1.7)
    return table


def free() -> Table:
    trials = {
        "asyncrl step": partial(ours, "free", 64, copy=False),
        **python_peers("free"),
    }
    table = Table("A free env, 4×84×84, 64 envs: steps/s", trials)
    table.ratio("asyncrl step", [*GYMNASIUM, "pufferlib"], 2.5)
    return table


def pong() -> Table:
    trials = {
        "asyncrl step": partial(ours, PONG, 16),
        "asyncrl send/recv": partial(ours, PONG, 16, batch_size=4),
        "bare": partial(peers.bare, PONG, 16),
    }
    for batch in (8, 4):
        trials[f"AtariVectorEnv, batch {batch}"] = partial(peers.ale_vector, 16, batch)
        trials[f"EnvPool, batch {batch}"] = partial(peers.envpool, "Pong-v5", 16, batch)
    table = Table("Pong, 84×84×4, 16 envs: steps/s", trials)
    for way in ("asyncrl step", "asyncrl send/recv"):
        table.ratio(way, ["bare"], 0.8)
        table.ratio(way, ["AtariVectorEnv", "EnvPool"], 1.3)
    return table


def sampling() -> None:
    draw([cartpole(), free(), pong()], Path("docs/bench.svg"))


def batched() -> None:
    """With two workers to a core, one of them steps while the other's results are with the parent."""
    cores = cpu_count()
    for name in (BATCHED, IN_PLACE):
        count = 16_384 * cores
        trials = {
            "asyncrl step": partial(ours, name, count, workers=cores, copy=False),
            "asyncrl send/recv": partial(ours, name, count, workers=2 * cores, batch_size=count // 2, copy=False),
            "bare": partial(peers.bare, name, count),
            "bare, with half the envs": partial(peers.bare, name, count // 2),
        }
        table = Table(f"{name}, {count:,} envs: steps/s", trials)
        table.ratio("asyncrl step", ["bare"])
        table.ratio("asyncrl send/recv", ["bare"], 0.85)


def stragglers() -> None:
    trials = {
        "asyncrl send/recv": partial(ours, "sleepy", 16, workers=16, batch_size=4),
        "AsyncVectorEnv": partial(peers.gymnasium, "AsyncVectorEnv", "sleepy", 16),
    }
    Table("16 envs on 16 workers, 1 step in 50 sleeps 20 ms: steps/s", trials).ratio("asyncrl send/recv", GYMNASIUM, 5)


def cost(name: str, count: int, figure: str) -> float:
    """Of a whole sampler: "MB" is PSS above that of the process before it, and "idle" is a share of one core."""
    import psutil

    def family() -> list[psutil.Process]:
        return [psutil.Process(), *psutil.Process().children(recursive=True)]

    def megabytes() -> float:
        return sum(process.memory_full_info().pss for process in family()) / 1e6

    def cpu_seconds() -> float:
        return sum(int(Path(f"/proc/{each.pid}/schedstat").read_text().split()[0]) for each in family()) / 1e9

    make_vec, actions = asyncrl.make_vec, next(random_actions(2, count))
    before, start = megabytes(), time.perf_counter()
    with make_vec(partial(make, name), num_envs=count) as envs:
        envs.reset(seed=0)
        for _ in range(200):
            envs.step(actions)
        if figure != "idle":
            return time.perf_counter() - start if figure == "s" else megabytes() - before
        time.sleep(0.5)
        used = cpu_seconds()
        time.sleep(3)
        return (cpu_seconds() - used) / 3


def scaling() -> None:
    counts = sorted({0, 1, 2, cpu_count() // 2, cpu_count(), 2 * cpu_count()})
    Table(
        "CartPole-v1, 64 envs, by workers: steps/s",
        {f"{n}": partial(ours, "CartPole-v1", 64, workers=n) for n in counts},
        9,
    )
    for name, figure, title in (
        ("CartPole-v1", "s", "seconds to start and take 200 steps"),
        ("CartPole-v1", "MB", "PSS in MB"),
        ("free", "MB", "PSS in MB"),
    ):
        table = Table(
            f"{name}: {title}", {f"{count} envs": partial(cost, name, count, figure) for count in (64, 640)}, 3
        )
        small, large = table.median("64 envs"), table.median("640 envs")
        print(f"  ten times the envs cost {large / small:.1f}×, bar 10×: {'met' if large <= 10 * small else 'SHORT'}")
        print(f"  each further env costs {(large - small) / 576 * 1000:.3g} {'ms' if figure == 's' else 'kB'}")
    idle = Table("An idle sampler: share of a core", {"64 envs": partial(cost, "CartPole-v1", 64, "idle")}, 1)
    print(f"  bar 0.01: {'met' if idle.median('64 envs') < 0.01 else 'SHORT'}")
