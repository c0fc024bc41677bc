"""`make bench-scores`: returns with no flags but the steps, in pieces that carry on where they stopped.

Each piece is a serial run in `runs/scores/NAME/SEED`, so its result does not depend on the machine's load.
"""

import statistics
import subprocess
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import asyncrl
from asyncrl.core.host import cpu_count
from asyncrl.runs.metrics import read_metrics
from bench.harness import figure

ENVS = Path(__file__).with_name("envs.py")
HER = Path(__file__).parents[1] / "examples" / "her.py"
MEMORIES = HER.with_name("memories.py")
GRU, TRANSFORMER = {"model": f"{MEMORIES}:GRU"}, {"model": f"{MEMORIES}:Transformer"}
DOOR = "MiniGrid-GoToDoor-5x5-v0"
ONE, THREE, FIVE = (21,), (21, 22, 23), (21, 22, 23, 24, 25)
MUJOCO = (31, 32, 33)  # the continuous preset was chosen with the others in view
TEXTBOOK_SAC = {"preset": "vector", "normalize_returns": False, "temperature": 0.2}


class Task(NamedTuple):
    env: str
    algo: str
    steps: int
    seeds: tuple[int, ...]
    target: float | None = None  # stops there, and gives the steps to it
    evaluate: bool = False  # scores the last weights greedily, instead of the last 100 training episodes
    settings: Mapping[str, object] = {}


TASKS = {
    "hopper": Task("Hopper-v5", "ppo", 1_000_000, MUJOCO),
    "walker": Task("Walker2d-v5", "ppo", 1_000_000, MUJOCO),
    "cheetah": Task("HalfCheetah-v5", "ppo", 1_000_000, (*MUJOCO, 34, 35), 4000),
    "ant": Task("Ant-v5", "ppo", 1_000_000, MUJOCO[:1]),
    "doorkey": Task(f"{ENVS}:doorkey", "ppo", 200_000, THREE),
    "lava": Task(f"{ENVS}:lava", "ppo", 300_000, THREE),
    "taxi": Task("Taxi-v4", "ppo", 500_000, THREE),
    "minatar": Task(f"{ENVS}:minatar", "ppo", 5_000_000, ONE),
    "pendulum": Task("Pendulum-v1", "ppo", 1_000_000, THREE, -250),
    "lander": Task("LunarLander-v3", "ppo", 2_000_000, THREE, 200),
    "spread": Task("mpe2.simple_spread_v4:parallel_env", "ppo", 3_000_000, ONE),
    "a3c-lander": Task("LunarLander-v3", "a3c", 4_000_000, THREE, 200),
    "a3c-pong": Task("PongNoFrameskip-v4", "a3c", 1_500_000, ONE, 18),
    "a3c-sticky-pong": Task("ALE/Pong-v5", "a3c", 3_000_000, ONE, 18),
    "textbook-pendulum": Task("Pendulum-v1", "sac", 15_000, THREE, evaluate=True, settings=TEXTBOOK_SAC),
    "textbook-cheetah": Task("HalfCheetah-v5", "sac", 150_000, ONE, evaluate=True, settings=TEXTBOOK_SAC),
    "her": Task(f"{HER}:BitFlip", f"{HER}:HER", 150_000, (51,), 0.95),
    "gru-previous": Task(f"{ENVS}:repeat_previous", "ppo", 500_000, THREE, 0.9, settings=GRU),
    "gru-first": Task(f"{ENVS}:repeat_first", "ppo", 500_000, THREE, 0.9, settings=GRU),
    "transformer": Task(f"{ENVS}:repeat_previous", "ppo", 500_000, THREE, 0.9, settings=TRANSFORMER),
    "entities-8": Task(f"{ENVS}:Richest", "ppo", 300_000, THREE, 0.9, settings={"env_kwargs": {"most": 8}}),
    "entities-50": Task(f"{ENVS}:Richest", "ppo", 300_000, THREE, 0.9, settings={"env_kwargs": {"most": 50}}),
    "mission": Task(DOOR, "ppo", 200_000, ONE),
    "no-mission": Task(DOOR, "ppo", 200_000, ONE, settings={"ignore_keys": "mission"}),
    "pqn-cartpole": Task("CartPole-v1", "pqn", 1_000_000, FIVE, 475),
    "pqn-minatar": Task(f"{ENVS}:minatar", "pqn", 5_000_000, (11,)),
    "pqn-pong": Task("PongNoFrameskip-v4", "pqn", 3_000_000, ONE, 18),
}


def folder(name: str, seed: int) -> Path:
    return Path("runs", "scores", name, str(seed))


def piece(name: str, seed: int) -> None:
    task = TASKS[name]
    options = {"steps": task.steps, "target_return": task.target, "seed": seed, "workers": 0, "device": "cpu"}
    asyncrl.run(task.env, algo=task.algo, out=folder(name, seed), resume=True, settings=task.settings, **options)


def outcome(name: str, seed: int) -> tuple[float, str]:
    task, rows = TASKS[name], list(read_metrics(folder(name, seed) / "metrics.jsonl"))
    last = rows[-1]
    if task.target is not None:
        late = f"{figure(last['mean_return'])} after {last['steps']:,} steps"
        return (last["steps"], f"{last['steps']:,}") if last["reached_target"] else (float("inf"), late)
    value = last["mean_return"]
    if task.evaluate:
        value = asyncrl.evaluate(folder(name, seed), checkpoint="latest", episodes=16)["mean_return"]
    returns = [row["mean_return"] for row in rows if row["episodes"] >= 100] or [value]
    fall = max(peak - now for peak, now in zip(accumulate(returns, max), returns, strict=True))
    return value, f"{figure(value)} (worst fall {figure(fall)})"


def main(names: list[str]) -> None:
    if strays := set(names) - set(TASKS):
        sys.exit(f"there is no {', '.join(strays)}; choose from {', '.join(TASKS)}")
    names = names or list(TASKS)
    code = "import sys, bench.scores as scores; scores.piece(sys.argv[1], int(sys.argv[2]))"
    commands = [[sys.executable, "-c", code, name, str(seed)] for name in names for seed in TASKS[name].seeds]
    with ThreadPoolExecutor(cpu_count()) as pool:
        list(pool.map(lambda command: subprocess.run(command, check=True), commands))
    for name in names:
        task = TASKS[name]
        values, texts = zip(*(outcome(name, seed) for seed in task.seeds), strict=True)
        what = f"return at {task.steps:,} steps" if task.target is None else f"steps to {task.target:g}"
        print(f"{name:16} {what:28} {figure(statistics.median(values)):10} {'; '.join(texts)}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
