"""ale-py's and EnvPool's vector envs."""

from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv
from stepping import one_rollout

import asyncrl
from asyncrl.sampler.collect import Collector
from asyncrl.train.envs import envs_for

GAME = {"num_threads": 1, "noop_max": 0, "use_fire_reset": False, "repeat_action_probability": 0.0}


def envpool(num_envs, task="CartPole-v1", **options):
    return pytest.importorskip("envpool").make_gymnasium(task, num_envs=num_envs, num_threads=1, **options)


def first_game(env, **settings):
    """Return the first episode that a run would report when it holds FIRE, and the learner's rewards and endings."""
    with closing(envs_for([env], {"batched": True, **settings}).open(1, 0)) as pool:
        collector, rewards, endings = Collector(pool, 1, 1), [], 0
        collector.resume(0)
        while True:
            rollout = one_rollout(collector, lambda *_: [[1]])
            rewards.append(rollout.rewards.item())
            endings += rollout.terminated.item()
            if rollout.episodes:
                return rollout.episodes[0], np.array(rewards), endings


@pytest.fixture(scope="module")
def whole_game():
    """The rewards of a game of SpaceInvaders, from ale-py alone."""
    env, rewards = AtariVectorEnv("space_invaders", 1, reward_clipping=False, **GAME), []
    env.reset(seed=0)
    while True:
        _, reward, terminated, *_ = env.step(np.array([1]))
        rewards.append(reward.item())
        if terminated:
            return np.array(rewards)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_batched_atari_id_ends_episodes_at_lives_and_scores_whole_games(whole_game, mode):
    kwargs = GAME | {"autoreset_mode": mode}
    episode, rewards, endings = first_game("ALE/SpaceInvaders-v5", env_kwargs=kwargs, life_loss=True)
    assert (episode["return"], episode["length"], endings) == (whole_game.sum(), len(whole_game), 3)
    assert rewards.tolist() == whole_game.tolist()


def test_an_atari_batch_that_clips_its_rewards_reports_true_scores(whole_game):
    episode, rewards, endings = first_game(lambda num_envs: AtariVectorEnv("space_invaders", num_envs, **GAME))
    assert (episode["return"], endings) == (whole_game.sum(), 1)
    assert rewards.tolist() == whole_game.clip(-1, 1).tolist() != whole_game.tolist()


def test_envpools_clipped_lives_add_up_to_whole_games():
    options = {"task": "SpaceInvaders-v5", "reward_clip": True, "episodic_life": True}
    episode, rewards, endings = first_game(lambda num_envs: envpool(num_envs, **options))
    assert endings == 3 and episode["return"] % 5 == 0 and episode["return"] >= 5 * rewards.sum() > 0


@pytest.mark.parametrize(
    ("env", "shape"),
    [("ALE/Pong-v5", (4, 40, 40)), (lambda num_envs: AtariVectorEnv("pong", num_envs, stack_num=1), (1, 84, 84))],
)
def test_a_batched_atari_env_gets_the_atari_preset(env, shape):
    settings = {"batched": True, "num_envs": 1, "rollout": 4, "device": "cpu"}
    with pytest.warns(RuntimeWarning, match="no episode ended"):
        result = asyncrl.run(env, steps=4, seed=0, workers=0, settings=settings)
    assert (result.settings["preset"], result.settings["clip_rewards"]) == ("atari", True)
    assert result.policy.act(np.zeros(shape, np.uint8))[0] in range(6)


@pytest.mark.parametrize("wrapper", [lambda env: env, gym.vector.VectorWrapper])
def test_envpools_workers_play_the_episodes_of_one_pool_with_that_seed(wrapper):
    expected = [envpool(4, **options).reset()[0] for options in ({}, {"seed": 7}, {"seed": [3, 9, 1, 5]})]
    with asyncrl.make_vec(lambda num_envs: wrapper(envpool(num_envs)), num_envs=4, workers=2, batched=True) as envs:
        starts = [envs.reset(seed=seed)[0] for seed in (None, 7, [3, 9, 1, 5])]
    np.testing.assert_array_equal(starts, expected)
    assert len(np.unique(starts[0], axis=0)) == 4
