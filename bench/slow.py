"""Training on slow and uneven simulators, with no flags but the algorithm and the number of envs."""

import statistics
import time
from functools import partial
from typing import Any

import asyncrl
from bench import slow_envs
from bench.harness import Table
from bench.peers import trainers

ALGOS = "ppo", "impala", "dqn"
# Each has an algorithm, its settings, and a score.
TASKS = {"CartPole-v1": ("ppo", {}, 475), "Pendulum-v1": ("sac", {}, -200), "echoes": ("ppo", {"lstm": 32}, 0.8)}


def limit(count: int, seconds: float, delays: str, scale: float = 1) -> float:
    """Return the steps a second of processes that each step one env, and wait for nothing else."""

    def alone(rank: int) -> float:
        env, steps = slow_envs.make("signs", delays, scale), 0
        env.reset(seed=rank)
        start = time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            steps += 1
            if env.step(0)[2]:
                env.reset()
        return steps / elapsed

    return sum(asyncrl.Workers(alone, count=count).join())


def rate(algo: str, count: int, seconds: float, delays: str, scale: float = 1, **settings: Any) -> float:
    env = partial(slow_envs.make, "signs", delays, scale)
    return asyncrl.run(env, algo=algo, time_limit=seconds, settings={"num_envs": count, **settings}).steps_per_second


def slow_envs_16() -> None:
    for delays, peer_steps in {"heavy tail": 50_000, "long resets": 75_000, "even": 35_000}.items():
        trials = {"the envs' own limit": partial(limit, 16, 15, delays)}
        trials |= {f"asyncrl {algo}": partial(rate, algo, 16, 15, delays) for algo in ALGOS}
        trials["Stable-Baselines3 PPO"] = partial(trainers.sb3_slow, "signs", delays, None, 15)
        trials["Sample Factory"] = partial(trainers.sample_factory_slow, delays, peer_steps)
        table = Table(f"16 envs that wait ({delays}): steps/s that are learnt from", trials, 1)
        for algo in ALGOS:
            table.ratio(f"asyncrl {algo}", ["the envs'"], 0.8)
        for peer in ("Stable", "Sample"):
            table.ratio("asyncrl ppo", [peer])


def slow_envs_64() -> None:
    trials = {"the envs' own limit": partial(limit, 64, 60, "heavy tail", 10)}
    trials |= {f"asyncrl {algo}": partial(rate, algo, 64, 60, "heavy tail", 10) for algo in ALGOS}
    table = Table("64 envs that are ten times slower: steps/s that are learnt from", trials, 1)
    for algo in ALGOS:
        table.ratio(f"asyncrl {algo}", ["the envs'"], 0.85)


def to_score(task: str, delays: str, seed: int = 1) -> dict[str, Any]:
    algo, settings, target = TASKS[task]
    options = {"target_return": target, "time_limit": 300, "settings": {"num_envs": 16, **settings}}
    result = asyncrl.run(partial(slow_envs.make, task, delays), algo=algo, seed=seed, **options)
    return {"value": result.seconds, "steps": result.steps, "arrived": result.reached_target}


def learning_from_slow_envs() -> None:
    for task, (algo, _, target) in TASKS.items():
        trials = {delays: partial(to_score, task, delays) for delays in ("heavy tail", "none")}
        table = Table(f"{algo} on 16 of {task}, by their delays: seconds to {target}", trials, 3, seeded=True)
        delayed, plain = (statistics.median(row["steps"] for row in rows) for rows in table.rows.values())
        print(f"  the delays take {delayed / plain:.2f}× the steps, bar 1.25×")
        most = 5 * table.median("heavy tail")
        peer = {"Stable-Baselines3": partial(trainers.sb3_slow, task, "heavy tail", target, most)}
        Table(f"The same, stopped at five times that ({most:.0f} s)", peer, 1)
