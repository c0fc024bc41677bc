"""What the mean of an info key is when only some episodes have it."""

import pytest
from toys import Counter

import asyncrl


class Lottery(Counter):
    """One episode in four succeeds, until the `last`. Only those have anything in their infos."""

    def __init__(self, last=10**9):
        super().__init__(length=1)
        self.last = last

    def step(self, action):
        obs, _, terminated, truncated, _ = super().step(action)
        won = obs[0] % 4 == 3 and obs[0] < self.last
        return obs, float(won), terminated, truncated, {"is_success": True, "coins": 8, "seconds": 6} if won else {}


def train(steps, **options):
    settings = {"info_last": ["is_success", "seconds"], "info_sum": ["coins"], "num_envs": 2, "log_seconds": 0}
    return asyncrl.run(Lottery, steps=steps, seed=0, workers=0, settings=settings | {"rollout": 8}, **options)


def test_a_missing_flag_or_sum_counts_as_0_and_any_other_value_is_left_out(tmp_path):
    rows = train(16, out=tmp_path).metrics, asyncrl.evaluate(tmp_path, env=Lottery, episodes=8)
    for row in rows:
        assert [row[f"info/{key}"] for key in ("is_success", "coins", "seconds")] == pytest.approx([0.25, 2, 6])


def test_a_rate_falls_to_0_when_the_successes_stop():
    row = train(160, env_kwargs={"last": 8}).metrics
    assert (row["info/is_success"], row["info/coins"], "info/seconds" in row) == (0, 0, False)
