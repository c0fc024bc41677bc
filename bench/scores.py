"""`make bench-scores`: returns with no flags but the steps, in pieces that carry on where they stopped.

Each piece is a serial run in `runs/scores/NAME/SEED`, so its result does not depend on the machine's load. The tables
show every piece that is finished there.
"""

import json
import statistics
import subprocess
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

import asyncrl
from asyncrl.algos import BUILT_IN
from asyncrl.core.host import cpu_count
from asyncrl.runs.intervals import interquartile_mean
from asyncrl.runs.metrics import read_metrics
from bench.harness import figure
from bench.report import PAGE, publish

ENVS = Path(__file__).with_name("envs.py")
EXAMPLES = Path(__file__).parents[1] / "examples"
HER, SHOWN = EXAMPLES / "her.py", EXAMPLES / "demonstrations.py"
GRU, TRANSFORMER = ({"model": f"{EXAMPLES}/memories.py:{name}"} for name in ("GRU", "Transformer"))
CONTROL = f"{ENVS}:Control"
DOOR = "MiniGrid-GoToDoor-5x5-v0"
SEEDS = 31, 32, 33  # No preset was tuned on these.
# These are D4PG's published scores at 250k steps, on tasks of the DeepMind Control suite.
D4PG = {
    "acrobot-swingup": 129,
    "cartpole-swingup_sparse": 753,
    "cheetah-run": 614,
    "finger-turn_hard": 449,
    "hopper-stand": 770,
    "walker-run": 611,
}
TUNED = [*D4PG, "finger-spin", "pendulum-swingup"]  # `sac` was tuned on these.
HELD_OUT = (
    "ball_in_cup-catch cartpole-balance cartpole-balance_sparse cartpole-swingup finger-turn_easy hopper-hop "
    "reacher-easy reacher-hard walker-stand walker-walk"
)
SUITE = [*TUNED, *HELD_OUT.split()]


class Task(NamedTuple):
    title: str
    env: str
    algo: str
    steps: int
    target: float | None = None  # The run stops there, and gives the steps to it.
    published: str = ""
    settings: Mapping[str, object] = {}
    seeds: tuple[int, ...] = SEEDS
    checks: int = 0  # With so many checks at even intervals, the score is the last policy's over 10 episodes.
    off: Mapping[str, object] = {}  # These values replace the preset's, its constants included.


def mujoco(name: str, algo: str, published: str, steps: int = 1_000_000, checks: int = 0) -> Task:
    return Task(name, name, algo, steps, published=published, checks=checks)


def control(name: str, algo: str) -> Task:
    checks = 5 if (name, algo) == ("cheetah-run", "sac") else 1  # Some departures are compared there at 100k steps.
    return Task(name, CONTROL, algo, 250_000, settings={"env_kwargs": {"task": name}}, checks=checks)


TASKS = {
    "hopper": mujoco("Hopper-v5", "ppo", "2,383 (CleanRL); 2,410 (the zoo)"),
    "walker": mujoco("Walker2d-v5", "ppo", "2,288; 3,479"),
    "cheetah": mujoco("HalfCheetah-v5", "ppo", "1,443; 5,819"),
    "ant": mujoco("Ant-v5", "ppo", "1,327 (the zoo)"),
    "humanoid": mujoco("Humanoid-v5", "ppo", "716 (CleanRL)"),
    "swimmer": mujoco("Swimmer-v5", "ppo", ""),
    "car": mujoco("MountainCarContinuous-v0", "ppo", "", 200_000),
    "doorkey": Task("MiniGrid DoorKey-5x5", f"{ENVS}:doorkey", "ppo", 200_000, published="0.97 (the zoo, at 100k)"),
    "doorkey-6": Task("MiniGrid DoorKey-6x6", f"{ENVS}:doorkey", "ppo", 100_000, settings={"env_kwargs": {"size": 6}}),
    "lava": Task("MiniGrid LavaGapS7", f"{ENVS}:lava", "ppo", 300_000),
    "taxi": Task("Taxi-v4", "Taxi-v4", "ppo", 500_000),
    "minatar": Task("MinAtar Breakout", f"{ENVS}:minatar", "ppo", 5_000_000, published="28 (gymnax's PPO)"),
    "pqn-minatar": Task("MinAtar Breakout", f"{ENVS}:minatar", "pqn", 5_000_000, published="28 (gymnax's PPO)"),
    "spread": Task("simple_spread_v4", "mpe2.simple_spread_v4:parallel_env", "ppo", 3_000_000),
    "mission": Task(DOOR, DOOR, "ppo", 200_000),
    "no-mission": Task(f"{DOOR} without its mission", DOOR, "ppo", 200_000, settings={"ignore_keys": "mission"}),
    "sac-walker": mujoco("Walker2d-v5", "sac", "3,603 (SAC)", 500_000, checks=10),
    "sac-cheetah": mujoco("HalfCheetah-v5", "sac", "9,838 (SAC)", 700_000, checks=14),
    "sac-ant": mujoco("Ant-v5", "sac", "4,970 (SAC)", 500_000, checks=10),
    "pendulum": Task("Pendulum-v1", "Pendulum-v1", "ppo", 1_000_000, -250),
    "lander": Task("LunarLander-v3", "LunarLander-v3", "ppo", 2_000_000, 200),
    "gru": Task("POPGym RepeatPreviousEasy, with a GRU", f"{ENVS}:repeat_previous", "ppo", 500_000, 0.9, settings=GRU),
    "transformer": Task(
        "RepeatPreviousEasy, with a transformer", f"{ENVS}:repeat_previous", "ppo", 500_000, 0.9, settings=TRANSFORMER
    ),
    "gru-first": Task("POPGym RepeatFirstEasy, with a GRU", f"{ENVS}:repeat_first", "ppo", 500_000, 0.9, settings=GRU),
    "entities": Task(
        "the richest of up to 50 items", f"{ENVS}:Richest", "ppo", 300_000, 0.9, settings={"env_kwargs": {"most": 50}}
    ),
    "pixels": Task(
        "Pendulum from 3 pictures of 32×32", f"{ENVS}:Drawn", "sac", 200_000, -250, settings={"frame_stack": 3}
    ),
    "maze": Task("a sparse maze", f"{SHOWN}:Maze", "sac", 150_000, 0.9),
    "demonstrations": Task("a sparse maze, with 20 demonstrations", f"{SHOWN}:Maze", f"{SHOWN}:Shown", 150_000, 0.9),
    "her": Task("bit flipping", f"{HER}:BitFlip", f"{HER}:HER", 150_000, 0.95),
    "pqn-cartpole": Task("CartPole-v1", "CartPole-v1", "pqn", 1_000_000, 475),
    "a3c-lander": Task("LunarLander-v3", "LunarLander-v3", "a3c", 4_000_000, 200),
    "a3c-pong": Task("PongNoFrameskip-v4", "PongNoFrameskip-v4", "a3c", 1_500_000, 18, seeds=(33, 34, 35, 36, 37)),
    "dqn-pong": Task("PongNoFrameskip-v4", "PongNoFrameskip-v4", "dqn", 1_000_000, 18),
    "pqn-pong": Task("PongNoFrameskip-v4", "PongNoFrameskip-v4", "pqn", 3_000_000, 18),
    **{f"dmc-{algo}-{task}": control(task, algo) for algo in ("sac", "ppo") for task in SUITE},
}


class Departure(NamedTuple):
    """A departure from a published algorithm."""

    off: Mapping[str, object]  # The values that switch it off.
    tasks: tuple[str, ...]


DEPARTURES = {
    "ppo-soap": Departure({"optimizer": "adam", "lr": 5e-4}, ("cheetah",)),
    "ppo-decay": Departure({"weight_decay": 0.0}, ("cheetah", "walker")),
    "ppo-std": Departure({"action_std": 1.0}, ("cheetah",)),
    "ppo-floor": Departure({"action_floor": 0.0}, ("doorkey-6",)),
    "sac-search": Departure({"search_changes": 0}, ("dmc-sac-cartpole-swingup_sparse", "dmc-sac-pendulum-swingup")),
    "sac-trust": Departure({"trust_until_termination": False}, ("dmc-sac-hopper-stand",)),
    "sac-limit": Departure({"obs_limit": 10.0}, ("dmc-sac-hopper-stand", "dmc-sac-finger-turn_hard")),
    "sac-soap": Departure({"optimizer": "adam"}, ("dmc-sac-cheetah-run", "sac-ant")),
    "sac-norm": Departure({"layer_norm": False}, ("dmc-sac-cheetah-run", "sac-ant")),
    "sac-delay": Departure({"policy_delay": 1}, ("dmc-sac-cheetah-run",)),
    "sac-returns": Departure({"n_step": 1}, ("sac-ant",)),
    "sac-scale": Departure({"action_scale": 1.0}, ("sac-ant",)),
}
# Without a departure, a slow task ends at these steps, and is compared with the preset's check there.
SHORTENED = {"dmc-sac-cheetah-run": 100_000, "sac-ant": 150_000}


def switched_off(departure: Departure, name: str) -> Task:
    task = TASKS[name]
    return task._replace(off=departure.off, steps=SHORTENED.get(name, task.steps), checks=min(task.checks, 1))


TASKS |= {f"off-{name}-{task}": switched_off(each, task) for name, each in DEPARTURES.items() for task in each.tasks}


def folder(name: str, seed: int) -> Path:
    return Path("runs", "scores", name, str(seed))


def piece(name: str, seed: int) -> None:
    task, out = TASKS[name], folder(name, seed)
    options = {"steps": task.steps, "target_return": task.target, "seed": seed, "workers": 0, "device": "cpu"}
    algo = type("Off", (BUILT_IN[task.algo],), {"presets": {"all": task.off}}) if task.off else task.algo
    settings = {**task.settings, "checkpoint_steps": task.checks and task.steps // task.checks}
    result = asyncrl.run(task.env, algo=algo, out=out, resume=True, settings=settings, **options)
    kept = sorted(out.glob("step-*.pt"), key=lambda file: int(file.stem.removeprefix("step-")))
    checks = [asyncrl.evaluate(file, algo=algo, episodes=10, workers=0)["mean_return"] for file in kept]
    (out / "score").write_text(json.dumps(checks or [result.mean_return]))


def finished(name: str) -> list[dict[str, Any]]:
    """Return the last row of each of a task's finished seeds, with its "checks" and the last as its "score"."""
    rows = []
    for file in (folder(name, seed) / "score" for seed in TASKS[name].seeds):
        if file.exists():
            *_, row = read_metrics(file.with_name("metrics.jsonl"))
            checks = json.loads(file.read_text())
            rows.append(row | {"score": checks[-1], "checks": checks})
    return rows


def thousands(steps: int) -> str:
    return figure(steps) if steps >= 100_000 else f"{steps / 1000:.0f}k"


def outcome(row: Mapping[str, Any]) -> str:
    late = f"not reached: {figure(row['score'])} at {thousands(row['steps'])}"
    return thousands(row["steps"]) if row["reached_target"] else late


def last_and_best(row: Mapping[str, Any]) -> str:
    best = max(row["checks"])
    return figure(row["score"]) + f" (best check {figure(best)})" * (best > row["score"])


def suite_rows() -> list[list[str]]:
    scores = {
        algo: {task: [row["score"] for row in finished(f"dmc-{algo}-{task}")] for task in SUITE}
        for algo in ("sac", "ppo")
    }
    rows = []
    for task in (task for task in SUITE if any(each[task] for each in scores.values())):
        cells = [", ".join(map(figure, each[task])) for each in scores.values()]
        rows.append([task + " (tuned on)" * (task in TUNED), *cells, str(D4PG.get(task, ""))])
    columns = [[seeds for seeds in each.values() if seeds] for each in scores.values()]

    def estimate(tasks: list[list[float]]) -> str:
        value, low, high = interquartile_mean(*tasks)
        return figure(value) + ("" if low is None or high is None else f" [{figure(low)}, {figure(high)}]")

    summaries = {
        "mean over the tasks": lambda tasks: figure(statistics.fmean(map(statistics.fmean, tasks))),
        "the same, of each task's worst seed": lambda tasks: figure(statistics.fmean(map(min, tasks))),
        "interquartile mean": estimate,
    }
    return (
        rows
        + [[f"**{name}**", *(of(tasks) if tasks else "" for tasks in columns), ""] for name, of in summaries.items()]
        if rows
        else []
    )


def departure_rows() -> list[list[str]]:
    rows = []
    for name, departure in DEPARTURES.items():
        values = ", ".join(f"`{key}={str(value).lower()}`" for key, value in departure.off.items())
        for key in departure.tasks:
            task, steps = TASKS[key], SHORTENED.get(key, TASKS[key].steps)
            on = [row["checks"][len(row["checks"]) * steps // task.steps - 1] for row in finished(key)]
            off = [row["score"] for row in finished(f"off-{name}-{key}")]
            if on and off:
                scores = ["; ".join(map(figure, each)) for each in (on, off)]
                rows.append([f"`{task.algo}`", values, task.title, thousands(steps), *scores])
    return rows


def write_tables() -> None:
    returns, races = [], []
    for name, task in TASKS.items():
        if not name.startswith(("dmc", "off")) and (rows := finished(name)):
            algo = f"`{task.algo.rpartition('/')[2]}`"
            if task.target is None:
                scores = "; ".join(map(last_and_best, rows))
                returns.append([algo, task.title, thousands(task.steps), scores, task.published])
            else:
                races.append([algo, task.title, f"{task.target:g}", "; ".join(map(outcome, rows))])
    for name, header, rows in (
        ("returns", ["algorithm", "task", "steps", "each seed's return", "published"], returns),
        ("races", ["algorithm", "task", "score", "each seed's steps to it"], races),
        ("suite", ["task", "`sac`", "`ppo`", "D4PG, published"], suite_rows()),
    ):
        print("", *(" | ".join(row) for row in rows), sep="\n")
        publish(name, header, rows)
    header = ["algorithm", "switched off by", "task", "steps", "each seed's score", "the same, without it"]
    publish("ablations", header, departure_rows(), PAGE.with_name("algorithms.md"))


def main(patterns: list[str]) -> None:
    if strays := [pattern for pattern in patterns if not any(fnmatch(name, pattern) for name in TASKS)]:
        sys.exit(f"there is no {', '.join(strays)}; choose from {', '.join(TASKS)}")
    names = [name for name in TASKS if any(fnmatch(name, pattern) for pattern in patterns or ["*"])]
    code = "import sys, bench.scores as scores; scores.piece(sys.argv[1], int(sys.argv[2]))"
    commands = [[sys.executable, "-c", code, name, str(seed)] for name in names for seed in TASKS[name].seeds]
    with ThreadPoolExecutor(cpu_count()) as pool:
        list(pool.map(lambda command: subprocess.run(command, check=True), commands))
    write_tables()


if __name__ == "__main__":
    main(sys.argv[1:])
