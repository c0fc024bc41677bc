"""A run's replay memory: its samplers against a plain reference, what an algorithm adds, and older files."""

import json
import shutil
import zlib
from dataclasses import dataclass
from functools import partial
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from parts import algorithm
from support import ROOT
from toys import Counter

import asyncrl
from asyncrl.algos import DQN
from asyncrl.core.rollout import Rollout
from asyncrl.core.spaces import Space
from asyncrl.devices.device import Placement
from asyncrl.learning.batch import Batch, Ends
from asyncrl.learning.replay import Replay
from asyncrl.learning.rewards import Rewards
from asyncrl.settings.schema import ReplayConfig, RewardConfig

GAMMA = 0.5


@dataclass
class Step:
    """Its number is also its action, its reward and its LSTM state. Each frame is a number of its own."""

    number: int
    obs: list
    next_obs: list
    ending: str
    following: "Step | None" = None
    is_open: bool = True  # The next step of its slot is still to come.

    def ahead(self, n_step):
        steps = [self]
        while len(steps) < n_step and not steps[-1].ending and steps[-1].following:
            steps.append(steps[-1].following)
        return steps

    def waits(self, n_step):
        steps = self.ahead(n_step)
        return len(steps) < n_step and not steps[-1].ending and steps[-1].is_open


class World:
    """Makes random rollouts, and keeps every step in a plain list."""

    def __init__(self, seed, stack, absence):
        self.rng, self.stack, self.absence = np.random.default_rng(seed), stack, absence
        self.frames, self.steps, self.oldest = count(1), [], 0

    def start(self, slots, **config):
        """Makes a new memory, as a run does when it starts or resumes."""
        self.config = ReplayConfig(replay_start=1, replay_ratio=1, batch_size=600, **config)
        placement = Placement(columns=(slots,), rollout=4, frame_stack=self.stack)
        networks = SimpleNamespace(observation_space=Space((), ()))
        self.replay = Replay(self.config, networks, Rewards(RewardConfig(gamma=GAMMA), placement), placement)
        self.reset(slots)

    def reset(self, slots):
        for step in self.steps:
            step.is_open = False
        self.obs, self.newest = [self.fresh() for _ in range(slots)], [None] * slots
        self.first, self.follows = [True] * slots, False

    def fresh(self):
        return [next(self.frames)] * self.stack

    def play(self, ends=("terminated", "truncated")):
        shape = 4, len(self.obs)
        present = self.rng.random(shape) >= self.absence
        endings = np.where(present, self.rng.choice(["", "", "", "", *ends], shape), "")
        obs, first, numbers, finals = np.zeros((*shape, self.stack), int), np.zeros(shape, bool), np.zeros(shape), []
        for t, slot in np.ndindex(shape):
            obs[t, slot], first[t, slot] = self.obs[slot], self.first[slot]
            if present[t, slot]:
                step = Step(len(self.steps), self.obs[slot], [*self.obs[slot][1:], next(self.frames)], endings[t, slot])
                if self.newest[slot]:
                    self.newest[slot].following = step
                self.steps.append(step)
                self.newest[slot], numbers[t, slot] = step, step.number
                self.obs[slot], self.first[slot] = self.fresh() if step.ending else step.next_obs, bool(step.ending)
                finals += [step.next_obs] * (step.ending == "truncated")

        def leaves(x):  # The second leaf is no stack, like an action mask.
            x = torch.tensor(x)
            return [x if self.stack > 1 else x[..., 0], -x[..., -1]]

        column = torch.tensor(numbers)[..., None]
        ends = Ends(leaves(self.obs + finals), None, None)
        batch = Batch(leaves(obs), column, None, None, None, None, None, {"mine": -column}, ends)
        flags = endings == "terminated", endings == "truncated", first
        rollout = Rollout(
            None, None, numbers.astype("f"), None, *flags, None, None, present=present, slots=np.arange(shape[1])
        )
        self.replay.record(batch, rollout, column, self.follows)
        self.follows = True
        if present.any():
            self.drop()

    def drop(self):
        waiting = sum(step.waits(self.config.n_step) for step in self.steps[self.oldest :])
        self.oldest = max(self.oldest, len(self.steps) - waiting - self.config.replay_size)

    def drawable(self):
        return {step.number for step in self.steps[self.oldest :] if not step.waits(self.config.n_step)}

    def draw(self, batches):
        self.replay.count(10_000, 0)
        return next(batches)


def shows(obs, index, frames):
    return obs[0][index].flatten().tolist() == frames and obs[1][index] == -frames[-1]


@st.composite
def worlds(draw):
    world = World(draw(st.integers(0, 999)), draw(st.integers(1, 3)), draw(st.sampled_from([0, 0.3, 0.8])))
    for resumes in range(draw(st.integers(1, 2))):
        saved = world.replay.state() if resumes else None
        world.start(draw(st.integers(1, 5)), n_step=draw(st.integers(1, 4)), replay_size=draw(st.integers(15, 30)))
        if saved:
            world.replay.restore(saved)
            world.drop()
        for _ in range(draw(st.integers(1, 25))):
            world.play()
            if world.rng.random() < 0.1:
                world.reset(len(world.obs))
        while not world.follows or not world.drawable() or not world.newest[0]:
            world.play()
    return world


@given(worlds())
def test_transitions_equal_a_plain_reference(world):
    batch = world.draw(world.replay.batches())
    found = {int(number): index for index, number in enumerate(batch.actions[:, 0].tolist())}
    assert set(found) == world.drawable()
    for number, index in found.items():
        steps = world.steps[number].ahead(world.config.n_step)
        bootstraps = steps[-1].ending != "terminated"
        assert batch.rewards[index] == sum(GAMMA**k * step.number for k, step in enumerate(steps))
        assert batch.discounts[index] == GAMMA ** len(steps) * bootstraps
        assert shows(batch.obs, index, steps[0].obs)
        assert shows(batch.next_obs, index, steps[-1].next_obs) or not bootstraps


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize(("end", "n_step"), [("truncated", 2), ("terminated", 3)])
def test_auto_sums_two_rewards_until_a_step_terminates(end, n_step, resume):
    world = World(0, 1, 0)
    world.start(4, n_step="auto")
    world.drop = lambda: None  # The memory never fills.
    for each in (end, end, "truncated"):
        world.play([each])
    if resume:
        saved = world.replay.state()
        world.start(4, n_step="auto")
        world.replay.restore(saved)
    batch = world.draw(world.replay.batches())
    for number, reward in zip(batch.actions[:, 0].long().tolist(), batch.rewards.tolist(), strict=True):
        assert reward == sum(GAMMA**k * step.number for k, step in enumerate(world.steps[number].ahead(n_step)))
    assert world.draw(world.replay.sequences(4)).n_step == n_step


@given(worlds(), st.integers(1, 7))
def test_sequences_and_their_targets_equal_a_plain_reference(world, length):
    batch = world.draw(world.replay.sequences(length))
    targets = batch.targets(batch.obs[1].float())  # An observation's value is minus its newest frame.
    found = {int(number): column for column, number in enumerate(batch.state[:, 0].tolist())}
    assert set(found) <= world.drawable()
    for number, column in found.items():
        rows, step = {}, world.steps[number]
        t = 0
        while step and t < length:
            rows[t] = step
            t += 2 if step.ending == "truncated" else 1  # The true last observation takes a row.
            step = step.following
        assert batch.present[:, column].nonzero().flatten().tolist() == list(rows)
        assert torch.equal(batch.weights[:, column], batch.present[:, column].float())
        before = None
        for t, step in rows.items():
            at = t, column
            assert batch.actions[at] == batch.rewards[at] == -batch.extras["mine"][at] == step.number
            assert shows(batch.obs, at, step.obs) and batch.first[at] == bool(before and before.ending)
            steps = step.ahead(min(world.config.n_step, length - t))
            tail = 0 if steps[-1].ending == "terminated" else -steps[-1].next_obs[-1] * GAMMA ** len(steps)
            assert targets[at] == sum(GAMMA**k * each.number for k, each in enumerate(steps)) + tail
            before = step


@pytest.mark.parametrize("resume", [False, True])
def test_transitions_are_drawn_by_their_priorities_and_weighted_against_them(resume):
    world, config = World(0, 1, 0), {"n_step": 1, "replay_size": 6, "priority_alpha": 0.5, "priority_beta": 0.5}
    world.start(2, **config)
    for _ in range(5):
        world.play()
    world.replay.update_priorities((world.draw(world.replay.batches()).actions[:, 0] - 33) ** 2)
    if resume:
        saved = world.replay.state()
        world.start(3, **config)
        world.replay.restore(saved)
    batches = [world.draw(world.replay.batches()) for _ in range(10)]
    priorities = torch.cat([batch.actions[:, 0] for batch in batches]).long() - 33
    torch.testing.assert_close(priorities.bincount() / 6000, torch.arange(7) / 21, atol=0.02, rtol=0)
    torch.testing.assert_close(torch.cat([batch.weights for batch in batches]), priorities**-0.5)


def test_a_sequences_priority_mixes_its_largest_and_its_mean_error():
    world = World(0, 1, 0)
    world.start(2, n_step=1, priority_alpha=1)
    world.play()
    batch = world.draw(world.replay.sequences(3))
    errors = torch.where(batch.present, batch.rewards + 1, 1e6)
    world.replay.update_priorities(errors)
    priorities = world.replay.state()["priorities"]
    for column, start in enumerate(batch.state[:, 0].long()):
        own = errors[:, column][batch.present[:, column]]
        assert priorities[start] == pytest.approx(0.9 * own.max() + 0.1 * own.mean())
    with pytest.raises(ValueError, match="needs 800 priorities, got 3"):
        world.replay.update_priorities(torch.ones(3))


def demonstration(**changes):
    """The first three steps are an episode, and the last stands alone."""
    obs, next_obs = [[0], [1], [2], [7]], [[1], [2], [3], [8]]
    steps = {"obs": [obs], "actions": [[0], [1], [0], [1]], "rewards": [1, 2, 4, 8], "next_obs": [next_obs]}
    replay = algorithm("dqn", spaces.Box(0, 9, (1,)), n_step=2, gamma=GAMMA, replay_size=9, replay_start=1).replay
    replay.begin()
    replay.add(**steps | {"terminated": [False, False, True, False]} | changes)
    return replay


def test_an_algorithms_own_transitions_are_joined_into_episodes():
    replay = demonstration()
    replay.count(99, 0)
    batch = next(replay.batches())
    ahead = batch.next_obs[0][:, 0] * (batch.discounts > 0)
    rows = torch.stack([batch.obs[0][:, 0], batch.actions[:, 0], batch.rewards, batch.discounts, ahead], 1)
    assert rows.unique(dim=0).tolist() == [[0, 0, 2, 0.25, 2], [1, 1, 4, 0, 0], [2, 0, 4, 0, 0], [7, 1, 8, 0.5, 8]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"obs": np.zeros((4, 1))}, "obs must be a list of 1 arrays"),
        ({"next_obs": [np.zeros((4, 2))]}, r"next_obs\[0\]"),
        ({"actions": [0.5] * 4}, "actions"),
        ({"actions": [[2]] * 4}, "actions must be"),
        ({"rewards": [1, 2, 3, np.nan]}, "finite"),
        ({"rewards": [0] * 10}, "do not fit in a replay_size of 9"),
        ({"extras": {"x": [1]}}, "a row for each of the 4"),
    ],
)
def test_transitions_that_do_not_fit_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        demonstration(**changes)


WIDE, NARROW, SHIFTED = spaces.Box(-2, 2, (1,)), spaces.Box(0, 1, (1,)), spaces.Discrete(3, start=1)


@pytest.mark.parametrize(
    ("space", "actions", "env_units", "expected"),
    [
        (WIDE, [2, -1], True, [1, -0.5]),
        (WIDE, [1, -0.5], None, [1, -0.5]),
        (WIDE, [1.5, 0], False, [1.5, 0]),
        (WIDE, [2, -1], None, "one is 2.*env_units=True"),
        (WIDE, [3, 0], True, "3 is outside"),
        (NARROW, [1, 0.25], True, [1, -0.5]),
        (NARROW, [1, -0.5], None, [1, -0.5]),
        (NARROW, [1, 0.25], None, "could be raw or in the env's units"),
        (spaces.Box(20, np.inf, (1,)), [60, 30], None, "could be raw"),
        (spaces.Box(-np.inf, np.inf, (1,)), [60, 30], None, [60, 30]),
        (SHIFTED, [3, 1], True, [2, 0]),
        (SHIFTED, [2, 1], None, "could be raw"),
        (SHIFTED, [3, 1], False, "one is 3"),
    ],
)
def test_a_demonstrations_actions_are_never_taken_in_the_wrong_units(space, actions, env_units, expected):
    replay, obs = algorithm("ppo", actions=space).context.replay(), [np.zeros((2, 3))]
    add = partial(replay.add, obs, np.array(actions)[:, None], [0, 0], obs, [True, True], env_units=env_units)
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            add()
    else:
        add()
        replay.begin()
        assert replay.state()["records/actions"][:2, 0].tolist() == expected


def spy(seen):
    class Spy(DQN):
        def learn(self, rollout):
            seen.extend(self.replay.batches())

    return Spy


def test_a_resume_clips_and_discounts_as_it_is_told_and_drops_another_envs_transitions(tmp_path):
    seen, settings = [], {"save_replay": True, "normalize_returns": False, "n_step": 1, "replay_start": 300}
    asyncrl.run(Counter, algo=spy(seen), steps=512, workers=0, settings=settings, out=tmp_path)
    assert seen[-1].rewards.max() == 2
    seen.clear()
    changes = {"clip_rewards": True, "gamma": 0.5, "num_envs": 1, "replay_size": 400}
    asyncrl.run(Counter, algo=spy(seen), steps=560, settings=changes, resume=tmp_path)
    assert seen[0].rewards.max() == 1 and seen[0].discounts.max() == 0.5
    seen.clear()
    with pytest.warns(UserWarning, match="not restored, since the envs have changed"):
        asyncrl.run(Counter, algo=spy(seen), steps=608, env_kwargs={"length": 9}, resume=tmp_path)
    assert not seen


def test_a_memory_smaller_than_one_step_of_the_envs_keeps_the_newest_transitions():
    settings = {"batched": True, "num_envs": 4096, "rollout": 2, "replay_size": 50, "replay_ratio": 0.25, "n_step": 1}
    seen = []
    asyncrl.run("CartPole-v1", algo=spy(seen), steps=16_000, workers=0, settings=settings)
    assert len(torch.cat([batch.obs[0] for batch in seen]).unique(dim=0)) == 50


@pytest.mark.parametrize("name", ["pendulum-sac", "breakout-dqn"])
def test_an_older_replay_file_gives_the_transitions_that_it_gave_and_its_run_carries_on(tmp_path, monkeypatch, name):
    def batches(self, original=Replay.batches):
        seen.extend(original(self))
        return seen

    monkeypatch.setattr(Replay, "batches", batches)
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / "format-2-replay" / name, tmp_path / name)
    steps, seen = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])["steps"], []
    settings = {"replay_size": 200, "replay_ratio": 200, "batch_size": 1600}
    assert asyncrl.run(resume=folder, steps=steps + 8, settings=settings).metrics["q_loss"] > 0
    (batch,) = seen
    ahead = [x * (discount > 0) for x, discount in zip(batch.next_obs[0], batch.discounts, strict=True)]
    rows = zip(batch.obs[0], batch.actions, batch.rewards, batch.discounts, ahead, strict=True)
    found = {zlib.crc32(b"".join(x.numpy().tobytes() for x in row)) for row in rows}
    expected = set(json.loads((folder / "expected.json").read_text()))
    assert expected <= found and len(found - expected) <= 16
