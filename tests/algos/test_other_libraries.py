"""The presets that give another library's PPO, and the errors that translate its names."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from parts import BOX, TWO, algorithm, gradient, learn, rollout, weights
from stable_baselines3 import PPO as TheirPPO
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from toys import Counter

import asyncrl
from asyncrl.algos import PPO, SAC
from asyncrl.algos.foreign import NAMES
from asyncrl.learning.batch import Ends
from asyncrl.sampler.layout import describe
from asyncrl.settings.resolve import Facts, resolve
from asyncrl.train.user_code import BUILT_IN_FIELDS


def preset(name, observations=BOX, actions=TWO, atari=False, **given):
    facts = Facts((describe(observations), describe(actions)), atari=atari, gpu=atari)
    return resolve(PPO, {"preset": name, **given}, facts).values


class Taped(gym.Wrapper):
    """Keeps each step's action as the env got it, its reward, its flags, and the observation that it led to."""

    def __init__(self, name):
        super().__init__(gym.make(name, max_episode_steps=15))
        self.tape = []

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.tape.append((action, reward, terminated, truncated and not terminated, obs))
        return obs, reward, terminated, truncated, info


def paired(ours, theirs):
    body = theirs.mlp_extractor
    layers = [*body.policy_net.parameters(), *theirs.action_net.parameters()]
    layers += [*body.value_net.parameters(), *theirs.value_net.parameters()]
    pairs = list(zip([*ours.actor.parameters(), *ours.critic.parameters()], layers, strict=True))
    pairs += [(ours.distribution.log_std, theirs.log_std)] if hasattr(theirs, "log_std") else []
    assert len(pairs) == len(list(ours.parameters())) == len(list(theirs.parameters()))
    return pairs


@pytest.mark.parametrize(("name", "clip_value"), [("Pendulum-v1", 0), ("CartPole-v1", 0), ("CartPole-v1", 0.02)])
def test_an_update_with_the_sb3_preset_is_stable_baselines3s_own(name, clip_value, monkeypatch):
    """Only the rollout is shorter than the default. It has 10 epochs of two minibatches."""
    env, length = Taped(name), 128
    theirs = TheirPPO("MlpPolicy", env, n_steps=length, clip_range_vf=clip_value or None, seed=1, device="cpu")
    settings = preset("sb3", env.observation_space, env.action_space, clip_value=clip_value)
    assert (settings["num_envs"], settings["rollout"] / settings["minibatches"]) == (1, theirs.batch_size)
    ours = algorithm("ppo", env.observation_space, env.action_space, **settings | {"minibatches": 2, "native": True})
    pairs = paired(ours.policy, theirs.policy)
    with torch.no_grad():
        if name == "Pendulum-v1":
            theirs.policy.action_net.bias += 1.5  # This is where a bound penalty would act.
        for mine, other in pairs:
            mine.copy_(other)
    before = weights(ours)

    orders = [np.random.default_rng(epoch).permutation(length) for epoch in range(10)]
    monkeypatch.setattr(np.random, "permutation", lambda count, left=iter(orders): next(left))  # noqa: B008
    monkeypatch.setattr(PPO, "shuffle", lambda *_, left=iter(orders): torch.tensor(next(left)).chunk(2))  # noqa: B008
    theirs.set_logger(Logger(None, []))
    theirs.learn(length)

    sent, rewards, terminated, truncated, following = (torch.tensor(np.array(x)) for x in zip(*env.tape, strict=True))
    buffer = theirs.rollout_buffer
    obs, actions, log_probs = (
        torch.tensor(x).view(length, 1, -1) for x in (buffer.observations, buffer.actions, buffer.log_probs)
    )
    assert truncated.any() and torch.equal(ours.policy.decoder(actions[:, 0])[0].to(sent.dtype), sent)
    batch = rollout(length, 1)[0]._replace(
        obs=[obs],
        actions=actions,
        rewards=rewards.float()[:, None],
        discounts=settings["gamma"] * ~terminated[:, None],
        extras={"log_probs": log_probs[..., 0]},
        ends=Ends([torch.cat([torch.tensor(theirs._last_obs), following[truncated]])], None, truncated.nonzero()[:, 0]),
    )
    assert len(learn(ours, batch)) == 20
    assert (weights(ours) - before).abs().max() > 3e-3
    assert max((mine - other).abs().max().item() for mine, other in pairs) < 2e-6


def test_the_sb3_preset_keeps_a_minibatch_at_64_steps_unless_their_number_is_given():
    given = {}, {"num_envs": 8}, {"rollout": 128}, {"num_envs": 8, "minibatches": 4}
    assert [preset("sb3", **each)["minibatches"] for each in given] == [32, 256, 2, 4]


def test_both_start_from_orthogonal_weights_with_stable_baselines3s_gains():
    theirs = TheirPPO("MlpPolicy", "Pendulum-v1", device="cpu").policy
    for name in ("sb3", "cleanrl"):
        settings = {"preset": name, "lr": 0, "rollout": 4, "epochs": 1}
        ours = asyncrl.run("Pendulum-v1", steps=1, workers=0, settings=settings).policy
        for pair in paired(ours, theirs):
            torch.testing.assert_close(*(torch.linalg.svdvals(x) if x.ndim == 2 else x for x in pair))


def test_the_cleanrl_preset_follows_the_gradient_of_its_loss():
    """A time limit ends the return, the advantages are the minibatch's, and the larger value error counts."""
    settings = preset("cleanrl", actions=BOX, clip_value=0.01, epochs=2, minibatches=1, lr=0.02)
    made = algorithm("ppo", actions=BOX, **settings)
    batch, _, ended = rollout(8, continuous=True)
    with torch.no_grad():
        old_log_probs, old_values, _, _ = made.evaluate(batch)
        ahead, advantages = made.values(batch.ends.obs, None)[:4], torch.zeros(9, 4)
    for t in reversed(range(8)):
        discounts = 0.9 * ~ended[t]
        advantages[t] = batch.rewards[t] + discounts * (ahead + 0.95 * advantages[t + 1]) - old_values[t]
        ahead = old_values[t]
    advantages = advantages[:8]
    targets = advantages + old_values
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)

    updates = made.learn(batch._replace(extras={"log_probs": old_log_probs}))
    next(updates)  # The second update is the first that anything is clipped in.
    log_probs, values, _, _ = made.evaluate(batch)
    ratios = (log_probs - old_log_probs).exp()
    plain, clipped = (values - targets) ** 2, (old_values + (values - old_values).clamp(-0.01, 0.01) - targets) ** 2
    assert (plain > clipped).any() and (plain < clipped).any() and ((ratios - 1).abs() > 0.2).any()
    surrogate = torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages).mean()
    expected = gradient(-surrogate + 0.5 * 0.5 * torch.maximum(plain, clipped).mean(), made)
    found = []
    made.optimizer.step = lambda loss: found.append(gradient(loss, made))
    next(updates)
    torch.testing.assert_close(found[0], expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_the_cleanrl_preset_scales_rewards_as_gymnasiums_wrapper_does(ending):
    class Paid(Showing):
        def step(self, action):
            self.steps += 1
            ends = self.steps % 20 == 0
            return np.zeros(3, np.float32), 1.0, ends and ending == "terminated", ends and ending == "truncated", {}

    settings = {"preset": "cleanrl", "normalize_returns": True, "num_envs": 1, "rollout": 50, "epochs": 1}
    ours = asyncrl.run(Paid, steps=150, workers=0, settings=settings).policy
    theirs = gym.wrappers.NormalizeReward(Paid(), gamma=0.99)
    for _ in range(150):
        scale = theirs.step(0)[1]
    assert ours.reward_normalizer.scale.item() == pytest.approx(scale, rel=1e-3)


class Showing(gym.Env):
    steps = 0

    def __init__(self, observations=BOX, actions=TWO):
        self.observation_space, self.action_space = observations, actions

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}


class Extractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 8)
        self.layer = torch.nn.Linear(math.prod(space.shape), 8)

    def forward(self, x):
        return self.layer(x.flatten(1))


def picture(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


@pytest.mark.parametrize(
    ("kind", "space", "model"),
    [
        ("MlpPolicy", BOX, Extractor),
        ("MlpPolicy", spaces.Box(0, 1, (10, 10, 4), bool), None),
        ("MlpPolicy", spaces.Box(0, 1, (1, 40, 40)), None),
        ("MlpPolicy", picture(128), None),
        ("MlpPolicy", picture(40, 40), None),
        ("MlpPolicy", picture(3, 20, 20), None),
        ("MlpPolicy", spaces.MultiDiscrete([2, 3]), None),
        ("CnnPolicy", picture(1, 36, 50), None),
        ("CnnPolicy", picture(3, 64, 64), None),
        ("CnnPolicy", picture(1, 40, 40), Extractor),
        ("MultiInputPolicy", spaces.Dict(a=picture(1, 40, 40)), None),
        ("MultiInputPolicy", spaces.Dict(a=picture(1, 40, 40), b=picture(5)), None),
    ],
    ids=str,
)
def test_the_sb3_preset_has_stable_baselines3s_network_and_inputs(kind, space, model):
    options = {"features_extractor_class": model} if model else {}
    theirs = TheirPPO(kind, Showing(space), n_steps=64, policy_kwargs=options, device="cpu").policy
    ours = algorithm("ppo", space, **preset("sb3", space) | {"model": model, "native": True}).policy
    layers = [*theirs.features_extractor.parameters(), *theirs.mlp_extractor.policy_net.parameters()]
    pairs = zip(
        [*ours.encoder.parameters(), *ours.actor.parameters()], [*layers, *theirs.action_net.parameters()], strict=True
    )
    assert sum(map(torch.numel, ours.parameters())) == sum(map(torch.numel, theirs.parameters()))
    space.seed(0)
    obs = space.sample()
    with torch.no_grad():
        for name, (mine, other) in zip((name for name, _ in ours.named_parameters()), pairs, strict=False):
            if "cnns" in name and other.ndim == 2:  # Our last convolution's outputs have their channels last.
                other = other.unflatten(1, (64, -1)).transpose(1, 2).flatten(1)
            mine.copy_(other)
        expected = theirs.get_distribution(theirs.obs_to_tensor(obs)[0]).distribution.probs[0]
    assert ours.probabilities(obs) == pytest.approx(expected.numpy(), abs=1e-6)


@pytest.mark.parametrize(("given", "total"), [({"target_entropy": -3}, -3), ({}, -1.5), ({"preset": "vector"}, -3)])
def test_sacs_target_entropy_is_a_total_as_in_stable_baselines3(given, total):
    settings = resolve(SAC, given, Facts((describe(BOX), describe(BOX)))).values
    made = algorithm("sac", BOX, BOX, **settings)
    assert made.temperature_loss(torch.tensor(total)).item() == pytest.approx(0, abs=1e-6)


def test_the_cleanrl_preset_takes_the_script_for_the_kind_of_env():
    frames = spaces.Box(0, 255, (4, 84, 84), np.uint8)
    scripts = preset("cleanrl"), preset("cleanrl", actions=BOX), preset("cleanrl", frames, atari=True)
    keys = "num_envs", "rollout", "clip", "entropy_weight", "normalize_obs", "clip_rewards", "hidden"
    assert [tuple(each[key] for key in keys) for each in scripts] == [
        (4, 128, 0.2, 0.01, False, False, "auto"),
        (1, 2048, 0.2, 0.0, True, False, "auto"),
        (8, 128, 0.1, 0.01, False, True, ()),
    ]
    with pytest.raises(ValueError, match="gives that library's PPO, and SAC has no such preset"):
        resolve(SAC, {"preset": "sb3"}, Facts())


def test_a_verbose_run_names_the_departures_that_are_on(capsys):
    def start_up(settings):
        result = asyncrl.run(
            "Pendulum-v1", steps=1, workers=0, settings={"rollout": 4, "epochs": 1} | settings, verbose=True
        )
        assert (result.policy.decoder[0].reach == 1) == ("preset" in settings)
        return capsys.readouterr().err

    names = "V-trace", "SOAP", "weight decay", "bound penalty"
    default, changed = start_up({}), start_up({"optimizer": "adam"})
    assert [name for name in names if name not in default] == []
    assert [name for name in names if name not in changed] == ["SOAP"]
    assert "unlike" not in start_up({"preset": "sb3"}) + start_up({"preset": "cleanrl"})


def test_every_foreign_name_is_refused_with_ours():
    for cleanrl, sb3, ours, conversion in NAMES:
        assert ours in BUILT_IN_FIELDS
        for name in {*cleanrl.split(), *sb3.split()} - {"batch_size", ours}:
            with pytest.raises(ValueError, match=f"{name} of .* is `{ours}` here") as error:
                asyncrl.run(Counter, settings={name: 1})
            assert conversion in str(error.value)
    with pytest.raises(ValueError, match="clip-coef of CleanRL is `clip`"):
        asyncrl.run(Counter, settings={"clip-coef": 1})
    with pytest.warns(UserWarning, match=r"batch_size of .* is `minibatches` here"):
        asyncrl.run(Counter, steps=1, workers=0, settings={"batch_size": 64, "rollout": 2})


def test_a_runs_last_warning_points_at_its_caller():
    with pytest.warns(RuntimeWarning, match="no episode ended") as caught:
        asyncrl.run("Pendulum-v1", steps=1, workers=0, settings={"rollout": 2, "epochs": 1})
    assert [each.filename for each in caught] == [__file__]
