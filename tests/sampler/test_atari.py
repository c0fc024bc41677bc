from contextlib import closing

import ale_py
import cv2
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation
from stepping import one_rollout
from support import ROOT

from asyncrl import WorkerError, collect, make_vec
from asyncrl.runs import checkpoint
from asyncrl.sampler.backends import Options
from asyncrl.sampler.backends.atari import atari_factory, make_atari
from asyncrl.sampler.collect import Collector
from asyncrl.sampler.pool import Pool
from asyncrl.train.envs import envs_for

gym.register_envs(ale_py)


@pytest.mark.parametrize(
    ("game", "size", "stack"),
    [("ALE/Pong-v5", 84, 4), ("BreakoutNoFrameskip-v4", 40, 2), ("ALE/Seaquest-v5", 84, 4), ("ALE/Enduro-v5", 63, 1)],
)
def test_frames_are_within_one_grey_level_of_gymnasiums(game, size, stack):
    theirs = FrameStackObservation(AtariPreprocessing(gym.make(game, frameskip=1), screen_size=size), stack)
    with make_atari(game, size=size, stack=stack, workers=0) as ours:
        assert ours.single_observation_space == theirs.observation_space
        got, expected = ours.reset(seed=3)[0], theirs.reset(seed=3)[0]
        for action in np.random.default_rng(0).integers(theirs.action_space.n, size=400):
            assert np.abs(got[0].astype(int) - expected).max() <= 1
            got, *outcome, _ = ours.step([action])
            expected, *their_outcome, _ = theirs.step(action)
            assert np.ravel(outcome).tolist() == their_outcome
            if their_outcome[1]:
                got, expected = ours.step([0])[0], theirs.reset()[0]


@pytest.mark.parametrize(
    ("game", "kwargs"), [("Breakout-v4", {}), ("Breakout-v0", {}), ("ALE/Breakout-v5", {"frameskip": 3})]
)
def test_an_id_keeps_its_own_frame_skip_and_stickiness(game, kwargs):
    theirs = gym.make(game, **kwargs)
    ours = atari_factory(game, kwargs, noop_max=0)()
    ours.reset(seed=3), theirs.reset(seed=3)
    for action in np.random.default_rng(0).integers(4, size=60):
        assert ours.step(action)[1:4] == theirs.step(action)[1:4]
        assert ours.ale.getEpisodeFrameNumber() == theirs.unwrapped.ale.getEpisodeFrameNumber()
        assert (ours.ale.getRAM() == theirs.unwrapped.ale.getRAM()).all()


def test_an_older_run_keeps_its_four_frames():
    settings = checkpoint.read(ROOT / "tests/fixtures/format-2-replay/breakout-dqn/latest.pt")["settings"]
    env = envs_for(["Breakout-v4"], settings).factories[0]()
    env.reset(seed=0)
    start = env.ale.getEpisodeFrameNumber()
    for _ in range(10):
        env.step(0)
    assert env.ale.getEpisodeFrameNumber() == start + 40


def test_crop_and_a_frame_skip_of_one():
    options = {"crop": (34, 194, 8, 152), "size": (50, 36), "frame_skip": 1, "env_kwargs": {"render_mode": "rgb_array"}}
    with make_atari("ALE/Pong-v5", workers=0, **options) as envs:
        envs.reset(seed=0)
        for _ in range(80):
            obs = envs.step([2])[0]
        screen = envs.get_attr("ale")[0].getScreenGrayscale()[34:194, 8:152]
        assert np.abs(obs[0, -1] - cv2.resize(screen, (36, 50), interpolation=cv2.INTER_AREA).astype(int)).max() <= 1
        assert envs.render()[0].shape == (210, 160, 3)


def test_a_lost_life_begins_an_episode_but_the_score_is_the_whole_games():
    def first_game(**options):
        game = atari_factory("ALE/SpaceInvaders-v5", **options)
        with make_vec(lambda: gym.Wrapper(game()), workers=0) as envs:
            endings, total, ended = 0, 0, True
            for rollout in collect(envs, lambda obs: ([1], {}), length=1, seed=0):
                assert rollout.first == ended
                ended = rollout.terminated.item()
                endings, total = endings + ended, total + rollout.rewards.sum()
                if rollout.episodes:
                    assert rollout.episodes[0]["return"] == total > 30
                    return endings, rollout.episodes

    (lives, cut), (one, whole) = first_game(life_loss=True), first_game()
    assert (lives, one, cut) == (3, 1, whole)


def test_the_episode_limit_counts_a_whole_game_and_restarts_it():
    options = Options(info_last=("lives",), max_episode_steps=60)
    with closing(Pool([atari_factory("ALE/Breakout-v5", life_loss=True)], 0, options=options)) as pool:
        collector = Collector(pool, 60, 1)
        collector.resume(0)
        rollout = one_rollout(collector, lambda *_: [[1]])
        (episode,) = rollout.episodes
        assert (episode["length"], episode["cut"]) == (60, 1)
        assert episode["info/lives"] == 5 - rollout.terminated.sum() < 5 == pool.call("ale")[0].lives()


def test_the_idle_start_presses_nothing_where_action_0_is_fire():
    class Watched:
        def __getattr__(self, name):
            return getattr(ale, name)

        def act(self, action):
            pressed.add(action.name)
            return ale.act(action)

    env, pressed = atari_factory("ALE/Backgammon-v5")(), set()
    ale, env.ale = env.ale, Watched()
    env.reset(seed=0)
    assert pressed == {"NOOP"}
    env.step(0)
    assert pressed == {"NOOP", "FIRE"}


@pytest.mark.parametrize("fire", [False, True])
def test_fire_on_reset_serves_the_ball_and_the_frame_limit_truncates(fire):
    options = {"fire_on_reset": fire, "sticky": 0, "env_kwargs": {"max_num_frames_per_episode": 400}}
    with make_atari("ALE/Breakout-v5", noop_max=0, workers=0, **options) as envs:
        envs.reset(seed=0)
        _, _, terminated, truncated, info = [envs.step([3]) for _ in range(100 - fire)][-1]
        assert (info["lives"][0], terminated[0], truncated[0]) == (5 - fire, False, True)


def test_bad_options_are_named():
    for env, options, cause in (
        ("CartPole-v1", {}, "not an Atari id"),
        ("ALE/Pong-v5", {"sticky": 2}, "sticky"),
        ("ALE/Pong-v5", {"env_kwargs": {"dificulty": 1}}, "'difficulty'"),
        ("ALE/Pong-v5", {"crop": (0, 300, 0, 160)}, "must fit"),
        ("ALE/Pong-v5", {"crop": (34, 194)}, "four numbers"),
        ("ALE/Pong-v5", {"frame_skip": (3, 3)}, "frame_skip must be a number, or a range"),
    ):
        with pytest.raises((ValueError, RuntimeError), match=cause):
            make_atari(env, workers=0, **options)
    envs = make_atari("Pong-v4", workers=0)
    envs.reset()
    with pytest.raises(WorkerError, match=r"action 99 is not in .*Discrete\(6\)"):
        envs.step([99])
