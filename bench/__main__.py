import platform
import sys
import time
from pathlib import Path

from asyncrl.core.host import cpu_count
from bench import harness, layouts, mujoco_budget, parts, report, sampling, slow, training

TARGETS = {
    "bench": [
        *(sampling.sampling, sampling.batched, sampling.stragglers, sampling.scaling),
        *(parts.ring, parts.rmsprop, parts.replay, parts.store, parts.meeting),
        *(training.throughput, training.dqn, training.lstm, training.sac, training.batched_ppo, training.learners),
        *(layouts.shares, layouts.costs, slow.slow_envs_16),
    ],
    "bench-learn": [
        *(training.cartpole, training.q_learning, training.dqn_learning, training.control),
        *(training.hopper, training.lag, training.ranks, training.learning_in_parts),
        *(training.batched_learning, training.pendulum),
        *(mujoco_budget.sac_on_mujoco, slow.slow_envs_64, slow.learning_from_slow_envs),
    ],
    "bench-atari": [training.pong, training.a3c_pong, training.games, training.pong_trainers],
    "bench-gpu": [training.gpu],
}

target, *only = sys.argv[1:]
benchmarks = {benchmark.__name__: benchmark for benchmark in TARGETS[target]}
if strays := set(only) - set(benchmarks):
    sys.exit(f"{target} has no {', '.join(strays)}; choose from {', '.join(benchmarks)}")
models = [line.partition(": ")[2] for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line]
print(f"{cpu_count()} cores of {(models or [platform.machine()])[0]}. Each figure is a median (least to most).")
start = time.monotonic()
for name in only or benchmarks:
    benchmarks[name]()
    report.publish(name, harness.COLUMNS, harness.ROWS)
    harness.ROWS.clear()
print(f"\n{target} took {time.monotonic() - start:.0f} s.")
