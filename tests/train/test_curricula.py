"""An evaluation, a resume and a replaced worker have the envs as a callback has left them."""

import json
import os
import signal
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from layouts import SMALL, over_layouts
from toys import Counter

import asyncrl
from asyncrl.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:the setting")


class Simulator:
    """Like one that is written in C, it shows no attributes."""

    __slots__ = ("gravity", "wind")


class Dials(Counter):
    """Each episode is one step, which pays the sum of all that can be set."""

    pid = staticmethod(os.getpid)

    def __init__(self, level=0):
        super().__init__(length=1)
        self.level, self.base, self.walls, self.weights, self.visits = level, 0, [], np.zeros(2), 0
        self.config, self.simulator = SimpleNamespace(noise=0.0), Simulator()
        self.simulator.gravity = self.simulator.wind = 0

    def reset(self, **options):
        self.place = 0
        return super().reset(**options)

    def step(self, action):
        self.visits += 1
        obs, _, *rest = super().step(action)
        return obs, self.total(), *rest

    def total(self, scale=1):
        hidden = self.simulator.gravity + self.simulator.wind
        return scale * float(self.level + self.base + sum(self.walls) + self.weights.sum() + self.config.noise + hidden)

    def set_level(self, level):
        self.level, self.place = level + self.base, self.place + 1

    def level_up(self, by=1):
        self.level += by
        return self.level

    def anneal(self, noise):
        self.config.noise = noise

    def build(self, wall):
        self.walls.append(wall)

    def set_weight(self, index, weight):
        self.weights[index] = weight

    def set_force(self, name, value):
        setattr(self.simulator, name, value)

    def blow(self):
        self.simulator.wind += 1

    def take_visits(self):
        visits, self.visits = self.visits, 0
        return visits


def train(callback, steps=80, **options):
    return asyncrl.run(Dials, steps=steps, workers=0, seed=1, settings=SMALL, callback=callback, **options)


def score(run, **options):
    return asyncrl.evaluate(run, env=Dials, episodes=2, workers=0, **options)["mean_return"]


@over_layouts()
def test_new_envs_get_every_change_in_its_order(layout, tmp_path):
    def curriculum(row, run):
        if not seen:
            run.set_attr("base", 100)
            run.call("set_level", 10)
            run.set_attr("base", 0)
        if len(seen) < 3:
            run.call("level_up")
        if len(seen) == 1 and layout.get("workers") != 0:
            os.kill(run.call("pid")[-1], signal.SIGKILL)
            run.call("level_up", 0)
        seen.append(set(run.call("total")))
        return len(seen) == 5

    seen = []
    settings = layout | {"max_restarts": 1, "eval_episodes": 2}
    result = asyncrl.run(Dials, steps=10**9, settings=settings, out=tmp_path, callback=curriculum)
    assert seen[:5] == [{111}, {112}, {113}, {113}, {113}]
    assert result.metrics["eval_return"] == score(tmp_path) == score(result.policy) == 113
    assert asyncrl.run(Dials, resume=tmp_path, steps=result.steps + 80).mean_return == 113


@pytest.mark.parametrize(
    ("calls", "entries"),
    [
        (lambda n: [("set_level", n), ("total", 2), ("level",), ("take_visits",)], 2),
        (lambda n: [("anneal", n / 8), ("set_weight", 0, n), ("set_weight", 1, -n / 2)], 3),
        (lambda n: [("set_force", "gravity", n), ("set_force", "wind", 2 * n)], 2),
        (lambda n: [("level_up",)], 1),
        (lambda n: [("level_up", 2)], 2),
        (lambda n: [("blow",)], 1),
        (lambda n: [("build", n)], 12),
        (lambda n: [("set_level", n), ("level_up",)], 24),
    ],
)
def test_a_checkpoint_keeps_the_calls_that_still_count(tmp_path, calls, entries):
    def curriculum(row, run):
        for call in calls(row["steps"] // 40):
            run.call(*call)
        totals.extend(run.call("total"))

    totals = []
    train(curriculum, 12 * 40, out=tmp_path)
    assert score(tmp_path) == totals[-1] and len(torch.load(tmp_path / "latest.pt")["attributes"]) == entries


@pytest.mark.parametrize(
    ("call", "reached"),
    [
        (("set_level", 5), True),
        (("anneal", 2), True),
        (("total", 2), True),
        (("take_visits",), True),
        (("level_up",), False),
    ],
)
@pytest.mark.filterwarnings("ignore:target_return does not count")
def test_only_a_call_that_changes_the_task_starts_the_count_for_the_target_again(call, reached):
    assert train(lambda row, run: run.call(*call), 400, target_return=0).reached_target == reached


def test_values_by_env_are_scored_equally_and_outlast_another_number_of_envs(tmp_path):
    settings = {"eval_episodes": 2, "num_envs": 10}
    result = asyncrl.run(
        Dials,
        steps=80,
        workers=0,
        settings=SMALL | settings,
        out=tmp_path,
        callback=lambda row, run: run.set_attr("level", list(range(10))),
    )
    assert result.metrics["eval_return"] == score(tmp_path) == 4.5
    assert asyncrl.run(Dials, resume=tmp_path, steps=240, settings={"num_envs": 20}).mean_return == 4.5


def test_what_is_in_doubt_is_asked_for(tmp_path, capsys, monkeypatch):
    def curriculum(row, run):
        run.call("set_level", 5)
        run.set_attr("teacher", object())

    train(curriculum, out=tmp_path / "lost")
    for use in (score, lambda folder: train(None, 160, resume=folder)):
        with pytest.raises(ValueError, match=r"cannot store what it gave to teacher.*curriculum=True"):
            use(tmp_path / "lost")
    assert train(None, 160, resume=tmp_path / "lost", curriculum=True).mean_return == 5

    flags = "eval", str(tmp_path / "lost"), f"--env={__file__}:Dials", "--env-arg=level=2", "--episodes=1", "--json"
    assert main(flags) == 2 and "other arguments" in capsys.readouterr().err
    for flag, level in (("--curriculum", 5), ("--no-curriculum", 2)):
        assert main([*flags, flag]) == 0 and json.loads(capsys.readouterr().out)["mean_return"] == level

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    with pytest.raises(ValueError, match="not known to be yours, and would call the env's set_level"):
        score(tmp_path / "lost")
