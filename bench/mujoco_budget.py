"""`sac` with no flags on MuJoCo, within the time that Stable-Baselines3's SAC takes for 30,000 steps."""

from functools import partial
from typing import Any

import asyncrl
from bench.harness import Table, figure
from bench.peers import trainers

GOALS = {"Hopper-v5": 2800, "Walker2d-v5": 4500, "Ant-v5": 3500, "HalfCheetah-v5": 8500}
PEER_STEPS = 30_000
CHECK_STEPS = 25_000
SEED = 131  # The preset was not tuned on this one.


def to_goal(env: str, limit: float) -> dict[str, Any]:
    """The greedy policy must average the goal over 3 episodes, and then over 20 others. The clock runs meanwhile."""
    checks: list[float] = []
    passed: list[float] = []

    def score(policy: asyncrl.Policy, episodes: int, seed: int) -> float:
        return asyncrl.evaluate(policy, env=env, episodes=episodes, seed=seed, workers=0)["mean_return"]

    def check(row: dict[str, Any], run: asyncrl.Run) -> bool:
        if not passed and row["steps"] // CHECK_STEPS > len(checks):
            checks.append(score(run.policy, 3, row["steps"]))
            if checks[-1] >= GOALS[env] and (longer := score(run.policy, 20, row["steps"] + 100)) >= GOALS[env]:
                passed.append(longer)
        return bool(passed)

    result = asyncrl.run(env, algo="sac", steps=10**7, seed=SEED, time_limit=limit, callback=check)
    last = passed[0] if passed else score(result.policy, 20, 0)
    note = f"a greedy mean of {figure(last)}, after checks of {' '.join(map(figure, checks))}"
    return {"value": result.seconds, "steps": result.steps, "arrived": last >= GOALS[env], "note": note}


def sac_on_mujoco() -> None:
    for env, goal in GOALS.items():
        peers = {f"Stable-Baselines3 SAC, {n} threads": partial(trainers.sb3_sac, env, 10, n) for n in (1, 2)}
        rates = Table(f"SAC on {env}: steps/s", peers, 1)
        if rates.rows:
            budget = PEER_STEPS / max(map(rates.median, rates.rows))
            Table(f"{env}: seconds to {goal}, in a budget of {budget:.0f}", {"sac": partial(to_goal, env, budget)}, 1)
