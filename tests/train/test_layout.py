"""Choosing a layout, which changes how fast a run learns and never what."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from parts import weights
from toy_games import Nim
from toys import Counter

import asyncrl
from asyncrl.algos import DQN, PPO, SAC
from asyncrl.sampler.timing import Timing
from asyncrl.train.costs import Sizes
from asyncrl.train.layout import Machine, Workload, choose_layout

pytestmark = pytest.mark.filterwarnings("ignore:the setting")
USUAL = {"workers": 1, "learners": 1, "threads": 1, "on_policy": False, "device": "auto", "lstm": 0}
USUAL |= {"num_envs": 32, "rollout": 32, "pace": "together"}

PHYSICS = Sizes(envs=32, steps=128, env_seconds=1e-4, acting=2e4, updates=40, learning=6e7, weights=36_000)


def layout_for(cores=4, gpu=False, work=(), **given):
    return choose_layout(USUAL | given, given, Workload(**{"sizes": PHYSICS} | dict(work)), Machine(cores, 1, gpu))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (4, "gradients", 0, True, "cpu")),
        ({"cores": 6}, (6, "gradients", 0, True, "cpu")),
        ({"cores": 1}, (0, "nothing", 1, True, "cpu")),
        ({"on_policy": True}, (4, "gradients", 0, False, "cpu")),
        ({"bf16": False, "graphs": False, "threads": 1, "save_replay": True}, (4, "gradients", 0, True, "cpu")),
        ({"workers": 0, "learners": 4}, (0, "nothing", 0, True, "cpu")),
        ({"workers": 3}, (0, "nothing", 3, True, "cpu")),
        ({"learners": 50}, (32, "gradients", 0, True, "cpu")),
        ({"learners": 50, "work": {"fewest_envs": 2}}, (16, "gradients", 0, True, "cpu")),
        ({"work": {"most_learners": 3}}, (3, "gradients", 0, True, "cpu")),
        (
            {"work": {"sizes": PHYSICS._replace(env_seconds=0, updates=400, learning=1e5)}},
            (0, "nothing", 1, True, "cpu"),
        ),
        ({"work": {"own_optimizer": "adam"}}, (0, "nothing", 1, True, "cpu")),
        ({"work": {"waits": True}}, (0, "nothing", 1, True, "cpu")),
        ({"pace": "own"}, (0, "nothing", 1, True, "cpu")),
        ({"gpu": True}, (4, "gradients", 0, True, "cpu")),
        ({"gpu": True, "work": {"weights": 10**6}}, (0, "nothing", 1, True, "cuda")),
        ({"workers": 3, "work": {"hogwild": True}}, (3, "weights", 0, False, "cpu")),
    ],
)
def test_the_layout_follows_from_the_sizes_and_the_settings(options, expected):
    assert layout_for(**options)[:5] == expected


@pytest.mark.quick
def test_cores_stay_idle_where_more_learners_would_not_pay():
    cheap = PHYSICS._replace(envs=256, env_seconds=1e-6, learning=2e7)
    counts = [
        layout_for(64, work={"sizes": sizes}, num_envs=256).processes
        for sizes in (cheap, PHYSICS._replace(envs=256, env_seconds=1e-2, learning=1e11))
    ]
    assert 1 < counts[0] < 32 < counts[1]


class SamePPO(PPO):
    pass


class SameSAC(SAC):
    pass


class SameDQN(DQN):
    pass


PAIRS = [("CartPole-v1", PPO, SamePPO), ("Pendulum-v1", SAC, SameSAC), ("CartPole-v1", DQN, SameDQN)]


class Chosen(Exception):
    pass


@pytest.mark.parametrize("cores", [2, 6, 64])
@pytest.mark.parametrize(("env", "base", "same"), PAIRS)
def test_an_empty_subclass_gets_the_layout_of_its_base(env, base, same, cores, monkeypatch):
    def stop(*args):
        raise Chosen(choose_layout(*args))

    monkeypatch.setattr("asyncrl.devices.distributed.cpu_count", lambda: cores)
    monkeypatch.setattr("asyncrl.train.run.choose_layout", stop)
    monkeypatch.setattr("asyncrl.sampler.timing.Calls.judged", lambda calls: Timing(step=1e-5))
    layouts = []
    for algo in (base, same):
        with pytest.raises(Chosen) as chosen:
            asyncrl.run(env, algo=algo)
        layouts += chosen.value.args
    assert layouts[0] == layouts[1] and layouts[0].processes <= min(cores, 16)  # More would only wait for each other.


@pytest.mark.parametrize("on_policy", [False, True])
@pytest.mark.parametrize(("env", "base", "same"), PAIRS)
def test_an_empty_subclass_learns_the_weights_of_its_base(env, base, same, on_policy):
    settings = {"num_envs": 4, "rollout": 8, "hidden": 8, "replay_start": 40, "on_policy": on_policy}
    runs = [asyncrl.run(env, algo=algo, steps=200, workers=0, seed=1, settings=settings) for algo in (base, same)]
    assert torch.equal(*(weights(run.policy) for run in runs))


class Numbered(Counter):
    """Observes its own number, which it takes from its first seed."""

    observation_space = gym.spaces.Box(0, 100, (2,))
    number = 0

    def reset(self, *, seed=None, options=None):
        self.number = self.number if seed is None else seed % 100
        super().reset(seed=seed)
        self.obs[0] = self.number
        return self.obs, {}


class Weighing(PPO):
    """Writes down each update's size, and how much each env's samples weigh in its gradient."""

    def __init__(self, config, context):
        super().__init__(config, context)
        self.scales = torch.nn.Parameter(torch.zeros(16))
        self.weigher = context.optimizer(self.scales)

    def learn(self, rollout):
        for index in rollout.shuffle(self.config.minibatches):
            batch = rollout.select(index)
            self.weigher.step(batch.mean(self.scales[batch.obs[0][..., 0].long()]))
            if self.context.index == 0:
                with self.log.open("a") as file:
                    print(*self.scales.grad.tolist(), file=file)
            yield {}


@pytest.mark.parametrize(("lstm", "sizes"), [(0, [13, 13, 12, 12]), (16, [15, 15, 10, 10])])
@pytest.mark.parametrize("learners", [1, 2, 3, 6, 8])
def test_a_rollout_gets_the_same_updates_on_any_number_of_learners(learners, lstm, sizes, tmp_path, monkeypatch):
    monkeypatch.setattr(Weighing, "log", tmp_path / "log", raising=False)
    settings = {"num_envs": 10, "rollout": 5, "hidden": 4, "lstm": lstm, "learners": learners, "max_norm": 1e9}
    assert asyncrl.run(Numbered, algo=Weighing, steps=100, seed=0, settings=settings).settings["learners"] == learners
    # A sample weighs one over its update's size, so these are each env's samples in each update of each rollout.
    samples = np.loadtxt(Weighing.log).reshape(2, 4, 16)[..., :10] * np.array(sizes)[:, None]
    np.testing.assert_allclose(samples, samples.round(), atol=1e-4)
    assert (samples.round().sum(1) == 5).all()


@pytest.mark.parametrize("on_policy", [False, True])
def test_on_policy_alone_decides_the_lag(on_policy):
    settings = {"num_envs": 6, "rollout": 8, "hidden": 8, "on_policy": on_policy}
    ways = {"workers": 0}, {"workers": 2}, {"learners": 3}
    lags = {asyncrl.run(Counter, steps=240, settings=settings | way).metrics["lag"] for way in ways}
    assert len(lags) == 1 and (lags.pop() == 0) == on_policy


class Bandit(gym.Env):
    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, pays):
        self.pays = pays

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.pays * float(action), True, False, {}


@pytest.mark.learns
@pytest.mark.parametrize(("algo", "steps"), [("ppo", 6000), ("dqn", 6000)])
def test_an_env_that_has_a_learner_to_itself_does_not_count_double(algo, steps):
    """Action 1 pays 1, 1 and -1.5 in the three envs, so it is the better one only if they weigh the same."""
    envs = [lambda pays=pays: Bandit(pays) for pays in (1.0, 1.0, -1.5)]
    settings = {"learners": 2, "num_envs": 3, "rollout": 128, "hidden": 8, "normalize_returns": False, "lr": 3e-3}
    policy = asyncrl.run(envs, algo=algo, steps=steps, seed=1, settings=settings).policy
    assert policy.act(np.zeros(1), deterministic=True)[0] == 1


def test_teams_with_equal_spaces_start_from_different_weights():
    result = asyncrl.run(Nim, steps=1, workers=0, settings={"teams": "first,second", "lr": 0})
    assert not torch.equal(*map(weights, result.policies.values()))


def test_a_hogwild_algorithm_with_teams_is_placed_and_described_as_a_trainers(told, recwarn):
    result = asyncrl.run(Nim, algo="a3c", steps=1, settings={"teams": "first,second", "threads": 2})
    assert "one trainer on cpu" in told.text and result.settings["on_policy"]
    assert not [each for each in recwarn if "no effect" in str(each.message)]
