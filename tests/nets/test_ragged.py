"""Sequences and text are used, whatever their padding, and what cannot be used is refused."""

from functools import partial

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from fake_gpu import FakeGPU
from gymnasium import spaces
from pettingzoo import ParallelEnv
from torch import nn

import asyncrl
from asyncrl.algos import PPO

pytestmark = pytest.mark.filterwarnings("ignore:the setting")
SMALL = {"num_envs": 2, "rollout": 8, "max_items": 6, "replay_start": 20, "batch_size": 8, "replay_ratio": 1}
JOB = spaces.Dict(size=spaces.Box(100, 200, (2,)), kind=spaces.Discrete(3, start=1))
TEXT = spaces.Text(4, min_length=0, charset="aé")


def shop(stack=False):
    return spaces.Dict(jobs=spaces.Sequence(JOB, stack=stack), note=TEXT, clock=spaces.Box(0, 9, (1,)))


def shop_at(t, stack=False):
    """At step t there are t jobs, of the sizes 101, 102 and so on, and the note has t letters."""
    jobs = [{"size": np.full(2, 101 + n, np.float32), "kind": 1 + n % 3} for n in range(t)]
    stacked = {key: np.array([job[key] for job in jobs]) for key in JOB}
    return {"jobs": stacked if stack else tuple(jobs), "note": "é" * t, "clock": np.float32([t])}


class Shop(gym.Env):
    def __init__(self, stack=False, actions=None):
        self.stack, self.observation_space, self.action_space = stack, shop(stack), actions or spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return shop_at(0, self.stack), {}

    def step(self, action):
        self.t += 1
        return shop_at(self.t, self.stack), 1.0, False, self.t == 4, {}


class Shops(ParallelEnv):
    metadata = {"name": "shops"}  # noqa: RUF012
    possible_agents = ("a", "b")

    def observation_space(self, agent):
        return shop()

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.t = list(self.possible_agents), 0
        return self.each(shop_at(0), {})

    def step(self, actions):
        self.t += 1
        self.agents = self.agents if self.t < 4 else []
        return self.each(shop_at(self.t), 1.0, False, self.t == 4, {})

    def each(self, *values):
        return tuple(dict.fromkeys(self.possible_agents, value) for value in values)


def batched(mode):
    return lambda num_envs: gym.vector.SyncVectorEnv([Shop] * num_envs, autoreset_mode=mode)


def train(env=Shop, steps=32, workers=0, settings=(), **options):
    return asyncrl.run(env, steps=steps, workers=workers, seed=1, settings=SMALL | dict(settings), **options)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Shop, {"workers": 1}),
        (partial(Shop, stack=True), {}),
        (Shops, {}),
        (batched("NextStep"), {"batched": True}),
        (batched("SameStep"), {"batched": True}),
    ],
)
def test_each_kind_of_env_delivers_its_items_and_text_and_the_last_ones_too(env, settings):
    class Checking(PPO):
        def learn(self, rollout):
            for obs in (self.policy.named([x.flatten(0, 1) for x in rollout.obs]), self.policy.named(rollout.ends.obs)):
                jobs, times = obs["jobs"], obs["clock"].long()
                assert torch.equal(jobs["mask"], torch.arange(6) < times)
                assert torch.equal(jobs["items"]["size"][..., 1], 100.0 + torch.arange(1, 7) * jobs["mask"])
                assert torch.equal(jobs["items"]["kind"], 1 + torch.arange(6) % 3 * jobs["mask"])
                assert [bytes(x).rstrip(b"\0").decode() for x in obs["note"].tolist()] == ["é" * t for t in times]
                seen.update(times.flatten().tolist())
            return super().learn(rollout)

    seen, settings = set(), dict(settings)
    train(env, algo=Checking, workers=settings.pop("workers", 0), settings=settings)
    assert seen == {0, 1, 2, 3, 4}


def test_a_model_gets_the_items_normalised_together_with_a_mask_and_text_as_bytes():
    class Seeing(nn.Module):
        def __init__(self, space):
            super().__init__()
            assert space["jobs"] == spaces.Sequence(JOB, stack=True) and space["note"].shape == (8,)

        def forward(self, obs):
            self.seen = obs
            return obs["clock"]

    policy = train(model=Seeing).policy
    policy.act({key: tuple(shop_at(t)[key] for t in (3, 1)) for key in shop()})
    jobs, sizes = policy.network.seen["jobs"], np.array([101, 101, 102, 101, 102, 103])
    wanted = (np.array([[101, 102, 103], [101, sizes.mean(), sizes.mean()]]) - sizes.mean()) / sizes.std()
    assert jobs["items"]["size"][..., 0].numpy() == pytest.approx(wanted, abs=1e-4)
    assert jobs["items"]["kind"].tolist() == [[1, 2, 3], [1, 1, 1]]
    assert jobs["mask"].tolist() == [[True, True, True], [True, False, False]]
    assert policy.network.seen["note"][1].tolist() == [*"é".encode(), 0, 0, 0, 0, 0, 0]


def test_the_default_encoder_sees_items_and_text_but_neither_their_padding_nor_the_items_order():
    policy, obs = train(settings={"action_floor": 0}).policy, shop_at(3)
    value = policy.value(obs)
    assert policy.value(obs | {"jobs": obs["jobs"][::-1]}) == pytest.approx(value, abs=1e-5)
    batch = policy.value({key: (obs[key], shop_at(4)[key], shop_at(0)[key]) for key in obs})
    assert batch[[0, 2]] == pytest.approx([value, policy.value(shop_at(0))], abs=1e-5)
    others = [policy.value(obs | change) for change in ({"jobs": obs["jobs"][:2]}, {"note": "aé"}, {"note": "éa"})]
    assert np.diff(np.sort([value, *others])).min() > 1e-4


@pytest.mark.parametrize(("algo", "lstm"), [("a3c", 0), ("ppo", 4), ("dqn", 4), ("sac", 0)])
def test_a_run_resumes_with_a_higher_limit_and_is_evaluated(tmp_path, algo, lstm):
    env = partial(Shop, actions=spaces.Box(-1, 1, (1,)) if algo == "sac" else None)
    before = train(env, algo=algo, settings={"lstm": lstm}, out=tmp_path).policy
    after = asyncrl.run(env, resume=tmp_path, steps=96, settings={"max_items": 9}).policy
    assert not torch.equal(*(next(each.encoder.readers.parameters()) for each in (before, after)))
    assert asyncrl.evaluate(tmp_path, env=env, episodes=1)["returns"] == [4]
    assert env().action_space.contains(asyncrl.load(tmp_path).act(shop_at(9) | {"note": ""})[0])


def test_a_gpu_learns_the_same_from_them_in_graphs(monkeypatch):
    monkeypatch.setattr(torch, "randperm", lambda count: torch.rand(count).argsort())  # A GPU shuffles so.
    settings = {"epochs": 1, "minibatches": 1, "critic_keys": "note", "eps": 1e-3}
    expected = train(steps=80, settings=settings, device="cpu").policy
    with FakeGPU().installed() as gpu:
        found = train(steps=80, settings=settings, device="cuda").policy
    assert gpu.counts["replays"] > gpu.counts["graphs"] >= 3
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), atol=2e-4, rtol=1e-3)


def test_an_export_takes_them_padded(tmp_path):
    policy = train(partial(Shop, actions=spaces.Box(-9, 9, (1,))), settings={"lr": 0.01}).policy
    asyncrl.export(policy, tmp_path / "policy.onnx")
    inputs = {
        "obs.clock": np.float32([[1]]),
        "obs.note": np.uint8([list("é".encode().ljust(8, b"\0"))]),
        "obs.jobs.mask": np.arange(6)[None] < 1,
        "obs.jobs.items.size": np.full((1, 6, 2), 101, np.float32),
        "obs.jobs.items.kind": np.ones((1, 6), np.int64),
    }
    (found,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(["action"], inputs)
    assert found[0] == pytest.approx(policy.act(shop_at(1))[0], abs=1e-4)


def test_passing_the_limit_is_an_error_that_names_it():
    with pytest.raises(asyncrl.WorkerError, match=r"observation\['jobs'\] has 3 items, and max_items is 2"):
        train(settings={"max_items": 2})
    with pytest.raises(ValueError, match=r"obs\['note'\] has 10 bytes, where .* allows 8"):
        train().policy.act(shop_at(5))


@pytest.mark.parametrize("space", [spaces.Graph(spaces.Discrete(2), None), spaces.Sequence(TEXT)])
def test_what_no_network_reads_is_refused_unless_it_is_left_out(space):
    def env():
        whole = spaces.Dict(more=spaces.Dict(odd=space), shop=shop())
        return gym.wrappers.TransformObservation(Shop(), lambda obs: {"more": {"odd": None}, "shop": obs}, whole)

    with pytest.raises(asyncrl.WorkerError, match=r"\['more'\]\['odd'\] is .*--set ignore_keys=more\.odd"):
        train(env)
    with pytest.raises(asyncrl.WorkerError, match=r"ignore_keys must name .*Did you mean 'more\.odd'"):
        train(env, settings={"ignore_keys": "more.od"})
    policy = train(env, settings={"ignore_keys": ("more.odd", "shop.note", "shop.clock")}).policy
    assert np.isfinite(policy.value({"shop": {"jobs": shop_at(2)["jobs"]}}))


@pytest.mark.learns
def test_a_policy_obeys_an_observation_that_is_only_text():
    class Obey(gym.Env):
        observation_space, action_space = spaces.Text(20), spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.side = int(self.np_random.integers(2))
            return ("left not right", "right not left")[self.side], {}

        def step(self, action):
            return "", float(action == self.side), True, False, {}

    policy = asyncrl.run(Obey, steps=3000, workers=0, seed=1).policy
    assert policy.act(["left not right", "right not left"], deterministic=True)[0].tolist() == [0, 1]
