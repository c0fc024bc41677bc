"""What training asks of the pool and the collector."""

import os
import re
import signal
import time
from contextlib import closing, nullcontext
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stepping import one_rollout

from asyncrl import WorkerError, make_vec
from asyncrl.sampler.backends import Options
from asyncrl.sampler.collect import Collector
from asyncrl.sampler.pool import Pool


class Scripted(gym.Env):
    """Resets to `start`. Each step is the next of `steps`: what differs from a plain step that observes `start`."""

    level = 0

    def __init__(self, *steps, space=None, start=0, info=None, actions=None):
        self.steps, self.start, self.info = iter(steps), start, info or {}
        self.observation_space, self.action_space = space or spaces.Discrete(9), actions or spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        return self.start, self.info

    def step(self, action):
        plain = {"obs": self.start, "reward": 1, "terminated": False, "truncated": False, "info": self.info}
        return tuple((plain | next(self.steps, {})).values())

    def pid(self):
        return os.getpid()

    def legal(self):
        return self.info["legal"]


def play(factory, length=1, **options):
    with closing(Pool([factory], 0, options=Options(strict=True, **options))) as pool:
        collector = Collector(pool, length, 1)
        collector.resume(0)
        return one_rollout(collector, lambda *_: [np.zeros((1, *leaf.shape)) for leaf in pool.action_space.leaves])


@pytest.mark.parametrize("ending", [False, True])
@pytest.mark.parametrize(
    ("space", "good", "bad", "cause"),
    [
        *((spaces.Box(0, 1, (2,), kind), [0, 6e4], [0, np.nan], "is not finite") for kind in ("f2", "f4", "f8", "g")),
        (spaces.Box(0, 1, (2,), "f8"), [0, -3e38], [0, -1e300], r"is beyond float32's range: -1e\+300"),
        (spaces.Box(0, 1, (2,), "f4"), [0, 3e38], [0, 1e300], "too large"),
        (spaces.Discrete(3, start=-1), -1, 2, "is 2, outside its space's -1 to 1"),
        (spaces.Discrete(3, start=200, dtype="u1"), 202, 199, "is 199, outside"),
        (spaces.MultiDiscrete([9, 2], "i2"), [8, 1], [0, 2], "is 2, outside its space's 0 to 1"),
    ],
)
def test_strict_refuses_an_observation_that_a_network_cannot_take(space, good, bad, cause, ending):
    steps = {}, {"obs": {"x": bad}, "truncated": ending}
    factory = partial(Scripted, *steps, space=spaces.Dict(x=space), start={"x": good})
    play(factory, 1)
    with pytest.raises(WorkerError, match=rf"^env 0: its observation\['x'\] .*{cause}"):
        play(factory, 2)


@pytest.mark.parametrize(("reward", "cause"), [(np.nan, "not finite"), (-np.inf, "not finite"), (1e39, "beyond")])
def test_strict_refuses_such_a_reward(reward, cause):
    with pytest.raises(WorkerError, match=f"^env 0: its reward is {cause}"):
        play(partial(Scripted, {"reward": reward}))


def test_strict_leaves_out_text_and_keeps_the_other_paths():
    space = spaces.Dict(mission=spaces.Text(5), pair=spaces.Tuple((spaces.Text(5), spaces.Discrete(9))))
    factory = partial(Scripted, space=space, start={"mission": "go", "pair": ("on", 7)})
    with closing(Pool([factory], 0, options=Options(strict=True))) as pool:
        assert pool.observation_space.nest([7]) == {"pair": ((), 7)}
    assert play(factory).obs == [7]
    with pytest.raises(ValueError, match="no part of a fixed size"):
        play(partial(Scripted, space=spaces.Text(5)))


@pytest.mark.parametrize("source", ["obs:more.legal", "info:legal", "info:more.legal", "method:legal"])
def test_a_mask_follows_the_observations_leaves(source):
    legal = {"legal": [0, 2, 1]}
    space = spaces.Dict(more=spaces.Dict(legal=spaces.Box(0, 2, (3,))))
    rollout = play(partial(Scripted, space=space, start={"more": legal}, info={**legal, "more": legal}), mask=source)
    assert [leaf.ravel().tolist() for leaf in rollout.obs] == [[0, 2, 1], [0, 1, 1]]


def test_a_nested_mask_covers_the_discrete_actions_and_may_be_empty_at_the_end():
    actions = spaces.Dict(a=spaces.MultiDiscrete([2, 3]), b=spaces.Box(0, 1), c=spaces.Discrete(2))
    info = {"legal": {"c": [0, 1], "b": None, "a": ([1, 0], [0, 1, 1])}}
    steps = {"truncated": True}, {"truncated": True, "info": {"legal": np.zeros(7)}}, {"truncated": True, "info": {}}
    rollout = play(partial(Scripted, *steps, info=info, actions=actions), 3, mask="info:legal")
    assert rollout.final_obs[1].tolist() == [[1, 0, 0, 1, 1, 0, 1], [1] * 7, [1] * 7]


@pytest.mark.parametrize(
    ("source", "kwargs", "cause"),
    [
        ("info:legal", {"info": {"legal": [0, 0, 0]}}, "all false"),
        ("info:legal", {"info": {"legal": [1, 1, 0, 0]}, "actions": spaces.MultiDiscrete([2, 2])}, "all false"),
        ("info:legal", {"info": {"legal": [1, 0]}}, "2 entries for 3 actions"),
        ("info:legal", {"info": {"other": 1}}, r"no action mask 'legal'; the keys are \['other'\]"),
        ("info:legal", {"actions": spaces.Box(0, 1)}, "cannot be masked"),
        ("obs:legl", {"space": spaces.Dict(legal=spaces.MultiBinary(3))}, "Did you mean 'legal'"),
        ("legal", {}, "obs:KEY"),
    ],
)
def test_a_wrong_mask_is_named(source, kwargs, cause):
    with pytest.raises(WorkerError, match=f"^env 0: .*{cause}"):
        play(partial(Scripted, **kwargs), mask=source)


def test_an_episode_has_the_info_keys_that_it_saw():
    end = {"terminated": True}
    steps = [end, {"info": {"won": 5, "a": {"b": 2}}}, {"info": {"won": np.True_, "a": {"b": [0.5]}}}, end, end]
    episodes = play(partial(Scripted, *steps), 5, info_last=("won",), info_sum=("a.b", "never")).episodes
    logged = [{key: value for key, value in episode.items() if "/" in key} for episode in episodes]
    assert logged == [{}, {"info/won": 1, "info/a.b": 2.5}, {}]
    with pytest.raises(WorkerError, match=r"info\['won'\] must be one number"):
        play(partial(Scripted, {"info": {"won": "yes"}}), info_last=("won",))


def test_only_an_episode_that_the_limit_ends_is_cut():
    rollout = play(partial(Scripted, {}, {"obs": 4}, {}, {"terminated": True}), 5, max_episode_steps=2)
    assert rollout.episodes == [{"return": 2, "length": 2, "env": 0, "cut": 1}, {"return": 2, "length": 2, "env": 0}]
    assert (rollout.final_obs, rollout.obs[0][2], rollout.truncated.ravel().tolist()) == ([4], 0, [0, 1, 0, 0, 0])


@pytest.mark.parametrize("found_by", ["rollout", "call"])
def test_a_replaced_worker_restarts_the_rollout_and_keeps_its_attributes(found_by):
    def act(obs, columns, first, acting, t):
        calls.append((t, columns.start, columns.stop, first.tolist()))
        if found_by == "rollout" and len(calls) == 3:
            os.kill(pids[-1], signal.SIGKILL)
        return [np.zeros(2, int)]

    calls, errors = [], []
    with closing(Pool([Scripted] * 4, 2, on_worker_error=errors.append)) as pool:
        pool.set_attr("level", [1, 2, 3, 4])
        collector = Collector(pool, 2, 1)
        collector.resume(0)
        pids = pool.call("pid")
        if found_by == "call":
            one_rollout(collector, act)
            os.kill(pids[-1], signal.SIGKILL)
            assert pool.call("pid")[-1] != pids[-1]
        rollout = one_rollout(collector, act)
        assert pool.call("level") == (1, 2, 3, 4)
    assert [error.rank for error in errors] == [1]
    assert pool.waited > 0
    with pytest.raises(ValueError, match="closed"):
        pool.call("level")
    assert calls[-4:] == [(t, start, start + 2, [False, t == 0]) for t in (0, 1) for start in (0, 2)]
    assert rollout.rewards.sum() == 8


@pytest.mark.parametrize("place", ["__init__", "step", "pid"])
def test_on_wait_can_end_any_wait(place):
    def on_wait():
        if time.monotonic() > deadline:
            raise TimeoutError

    stuck = type("Stuck", (Scripted,), {place: lambda *_: time.sleep(1000)})
    deadline = time.monotonic() + 0.3
    with pytest.raises(TimeoutError), closing(Pool([stuck], 1, on_wait=on_wait)) as pool:
        pool.call("pid")
        one_rollout(Collector(pool, 1, 1), lambda *_: [[0]])


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("fails_first", [False, True])
def test_an_error_in_close_is_shown_and_hides_no_other(workers, fails_first, capfd):
    class Recorder(Scripted):
        def close(self):
            raise OSError("the disk is full")

    steps = [{"reward": "none" if fails_first else 1}]
    earlier = pytest.raises(WorkerError, match="reward must be one number") if fails_first else nullcontext()
    with earlier, make_vec(partial(Recorder, *steps), num_envs=4, workers=workers) as envs:
        envs.reset()
        envs.step([0] * 4)
    shown = capfd.readouterr().err
    assert sorted(re.findall(r"close\(\) of env (\d).* raised OSError: the disk is full", shown)) == list("0123")
    assert shown.count("in close\n") == max(workers, 1)
