"""Batched envs and games, against what they give when they are run directly."""

import pickle
import re
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils import BaseParallelWrapper, BaseWrapper, wrappers
from pettingzoo.utils.conversions import aec_to_parallel, parallel_to_aec, turn_based_aec_to_parallel
from stepping import one_rollout
from toy_games import Counters, Nim, Relay

from asyncrl import WorkerError, collect, make_vec
from asyncrl.sampler.backends import Options
from asyncrl.sampler.caller import Caller
from asyncrl.sampler.collect import Collector
from asyncrl.sampler.factories import factory_for, find_spec
from asyncrl.sampler.pool import Pool

MODES = ["NextStep", "SameStep", "Disabled"]


class OneCounter(gym.Env):
    """A copy of Counters."""

    observation_space, action_space = Counters.single_observation_space, Counters.single_action_space

    def __init__(self):
        self.batch = Counters(1, "Disabled")

    def info(self):
        return {"legal": self.action_masks(), "stats": {"step": float(self.batch.obs[0, 1])}}

    def action_masks(self):
        return list(self.batch.action_masks()[0])

    def reset(self, *, seed=None, options=None):
        return self.batch.reset(seed=seed)[0][0].copy(), self.info()

    def step(self, action):
        return *(values[0].copy() for values in self.batch.step(action)[:4]), self.info()


def synced(num_envs, mode):
    return SyncVectorEnv([OneCounter] * num_envs, autoreset_mode=mode)


def rollout_of(factories, workers, length, act, **options):
    with closing(Pool(factories, workers, options=Options(strict=True, **options))) as pool:
        collector = Collector(pool, length, 0.5, by_env=True)
        collector.resume(0)
        return one_rollout(collector, lambda obs, *_: [act(*obs)])


def require_counters_transitions(rollout, obs, final_obs, start=0):
    """Each column's present steps are that copy's transitions from its `start`, and nothing else counts."""
    assert not (rollout.rewards + rollout.terminated + rollout.truncated)[~rollout.present].any()
    np.testing.assert_array_equal(final_obs, obs[rollout.truncated] + [0, 1])
    for env, present in enumerate(rollout.present.T):
        length = (2, 3, 5)[env % 3]
        episode, step = divmod(start + np.arange(present.sum()), length)
        np.testing.assert_array_equal(obs[present, env], np.stack([episode, step], 1))
        np.testing.assert_array_equal(rollout.rewards[present, env], (step + 1) % 3)
        np.testing.assert_array_equal(rollout.first[present, env], step == 0)
        np.testing.assert_array_equal(rollout.terminated[present, env], (step == length - 1) & (env % 2 == 0))
        np.testing.assert_array_equal(rollout.truncated[present, env], (step == length - 1) & (env % 2 == 1))
        ended = [(each["return"], each["length"]) for each in rollout.episodes if each["env"] == env]
        assert ended == [(((np.arange(length) + 1) % 3).sum(), length)] * (step == length - 1).sum()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("factory", "workers", "mask"),
    [
        (Counters, 2, "info:legal"),
        (Counters, 0, "method:action_masks"),
        (synced, 0, "info:legal"),
        (synced, 0, "method:action_masks"),
    ],
)
def test_a_batched_rollout_has_each_transition_once_with_its_mask_and_logs(factory, workers, mask, mode):
    options = {"batched": True, "mask": mask, "info_last": ("stats.step", "never"), "info_sum": ("stats.none",)}
    rollout = rollout_of([partial(factory, mode=mode)] * 7, workers, 20, lambda obs, _: (obs[:, 1] + 1) % 3, **options)
    (obs, masks), present = rollout.obs, rollout.present
    require_counters_transitions(rollout, obs, rollout.final_obs[0])
    ended = rollout.terminated | rollout.truncated
    np.testing.assert_array_equal(present[1:], ~ended[:-1] | (mode != "NextStep"))
    np.testing.assert_array_equal(masks, (obs[..., 1:] % 3 != np.arange(3)) | ~present[..., None])
    assert rollout.final_obs[1].all()
    for episode in rollout.episodes:
        assert list(episode) == ["return", "length", "env", "info/stats.step"]
        assert episode["info/stats.step"] == episode["length"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ["gymnasium's", "batched", "wrapped"])
def test_collect_takes_any_vector_env_and_gives_infos_and_next_observations(kind, mode):
    def act(obs):
        assert obs[:, 1].max() < 5  # never an episode's last observation
        return (obs[:, 1] + 1) % 3, {"step": obs[:, 1]}

    if kind == "wrapped":
        envs = gym.vector.VectorWrapper(make_vec(OneCounter, num_envs=5, workers=0, autoreset_mode=mode))
    else:
        envs = synced(5, mode) if kind == "gymnasium's" else Counters(5, mode)
    rollout = next(collect(envs, act, length=20, seed=0, info_keys=["stats.step", "never"], next_obs=True))
    present = rollout.present
    require_counters_transitions(rollout, rollout.obs, rollout.final_obs)
    np.testing.assert_array_equal(rollout.next_obs[present], rollout.obs[present] + [0, 1])
    np.testing.assert_array_equal(rollout.infos["stats.step"], (rollout.extras["step"] + 1) * present)
    np.testing.assert_array_equal(rollout.infos["_stats.step"], present)
    assert not rollout.infos["_never"].any()
    assert not envs.closed


@pytest.mark.parametrize("mode", MODES)
def test_make_vec_passes_a_batched_env_through(mode, monkeypatch):
    def same(ours, theirs):
        np.testing.assert_equal(ours[:-1], theirs[:-1])
        assert ours[-1].keys() == theirs[-1].keys()
        np.testing.assert_equal(ours[-1]["stats"], theirs[-1]["stats"])
        for pair in zip(ours[-1].get("final_obs", []), theirs[-1].get("final_obs", []), strict=True):
            np.testing.assert_equal(*pair)

    theirs = synced(5, mode)
    with make_vec(synced, num_envs=5, workers=2, batched=True, env_kwargs={"mode": mode}) as ours:
        assert ours.metadata["autoreset_mode"].value == mode
        same(ours.reset(seed=3), theirs.reset(seed=3))
        monkeypatch.delattr(pickle, "dumps")
        monkeypatch.delattr(pickle, "loads")
        for actions in np.random.default_rng(0).integers(3, size=(12, 5)):
            same(ours.step(actions), expected := theirs.step(actions))
            if mode == "Disabled" and (ended := expected[2] | expected[3]).any():
                same(ours.reset(options={"reset_mask": ended}), theirs.reset(options={"reset_mask": ended}))
        monkeypatch.undo()


def test_numpy_cartpole_through_send_and_recv_equals_the_env_run_directly():
    theirs = [gym.make_vec("CartPole-v1", 32) for _ in range(2)]
    expected = [(envs.reset(seed=7 + 32 * half)[0], 0, False, False) for half, envs in enumerate(theirs)]
    rng, endings = np.random.default_rng(0), 0
    with make_vec("CartPole-v1", num_envs=64, workers=2, batch_size=32, batched=True) as ours:
        ours.async_reset(seed=7)
        for _ in range(100):
            *got, _, ids = ours.recv()
            half, actions = ids[0] // 32, rng.integers(2, size=32)
            assert ids.tolist() == list(range(32 * half, 32 * half + 32))
            for pair in zip(got, expected[half], strict=True):
                np.testing.assert_array_equal(*pair)
            for wrong in (ids[::-1], ids[:16]):
                with pytest.raises(ValueError, match="go together"):
                    ours.send(actions[: len(wrong)], wrong)
            ours.send(actions, ids)
            expected[half] = theirs[half].step(actions)[:4]
            endings += got[2].sum()
    assert endings > 50


def test_ale_pys_own_vector_env_is_batched_by_its_id():
    kwargs = {"max_num_frames_per_episode": 60, "num_threads": 1, "noop_max": 0, "autoreset_mode": "SameStep"}
    with make_vec("ALE/Pong-v5", workers=1, batched=True, env_kwargs=kwargs) as envs:
        source = collect(envs, lambda obs: ([0], {}), length=20, seed=0, info_keys=["lives"])
        rollout = next(source)
    assert rollout.truncated.sum() == len(rollout.episodes) == 1
    assert rollout.final_obs.shape == (1, 4, 84, 84)
    assert (rollout.final_obs != rollout.obs[rollout.first][1]).any()


@pytest.mark.parametrize(("mode", "restarts"), [("Disabled", True), ("SameStep", False), ("NextStep", False)])
def test_a_batched_episode_is_cut_and_reset_if_it_can_be(mode, restarts):
    factory = partial(Counters, mode=mode, lengths=(3, 100))
    rollout = rollout_of([factory] * 2, 0, 5, lambda obs: np.ones(2, int), batched=True, max_episode_steps=4)
    assert rollout.episodes[:2] == [
        {"return": 3, "length": 3, "env": 0},
        {"return": 4, "length": 4, "env": 1, "cut": 1},
    ]
    assert rollout.final_obs[0].tolist() == [[0, 4]]
    assert rollout.obs[0][4, 1].tolist() == ([1, 0] if restarts else [0, 4])


def test_calls_reach_a_batched_env_and_a_game():
    with closing(Pool([Counters] * 3, 2, options=Options(batched=True))) as pool:
        pool.set_attr("bonus", [1, 2, 3])
        assert [each.tolist() for each in pool.call("bonus")] == [[1, 2], [3]]
        assert pool.render_first().shape == (8, 8, 3)
    with make_vec(Relay, num_envs=2, workers=0) as envs:
        envs.reset()
        envs.set_attr("bonus", [10, 20])
        assert envs.step([0] * 6)[1].tolist() == [10, 10, 0, 20, 20, 0]


@pytest.mark.parametrize("workers", [0, 2])
def test_agents_that_die_and_join_have_exact_episodes(workers):
    rollout = rollout_of([Relay] * 3, workers, 12, lambda obs: np.ones(len(obs), int), info_sum=("stats.step",))
    step, agent = np.broadcast_arrays(np.arange(12)[:, None] % 6, np.arange(9) % 3)
    starts, ends = np.array([0, 0, 3])[agent], np.array([1, 5, 5])[agent]
    present = (starts <= step) & (step <= ends)
    np.testing.assert_array_equal(rollout.present, present)
    np.testing.assert_array_equal(rollout.rewards, present * (agent + 1))
    np.testing.assert_array_equal(rollout.obs[0][present], np.stack([agent, step], -1)[present])
    np.testing.assert_array_equal(rollout.first, ~present | (step == starts))
    np.testing.assert_array_equal(rollout.terminated, (step == ends) & (agent == 0))
    np.testing.assert_array_equal(rollout.truncated, (step == ends) & (agent > 0))
    assert rollout.final_obs[0].tolist() == [[1, 6], [2, 6]] * 6
    got = sorted((each["env"], each["return"], each["length"], each["info/stats.step"]) for each in rollout.episodes)
    assert got == [(env, *[(2, 2, 3), (12, 6, 21), (9, 3, 15)][env % 3]) for env in range(9) for _ in range(2)]


def test_a_game_as_a_vector_env_says_who_is_there():
    with make_vec(Relay, num_envs=2, workers=2) as envs:
        assert envs.reset()[1]["acting"].tolist() == [True, True, False] * 2
        envs.step([1] * 6)
        _, rewards, terminated, _, info = envs.step([1] * 6)
        assert (rewards.tolist(), terminated.tolist()) == ([1, 2, 0] * 2, [True, False, False] * 2)
        assert (info["present"].tolist(), info["acting"].tolist()) == ([1, 1, 0] * 2, [0, 1, 0] * 2)
        assert (info["final_obs"][3].tolist(), info["stats"]["step"].tolist()) == ([0, 2], [0, 2, 0] * 2)
        wrapped = collect(gym.vector.VectorWrapper(envs), lambda obs: (np.ones(len(obs), int), {}), length=6)
        assert sorted(each["return"] for each in next(wrapped).episodes) == [2, 2, 9, 9, 12, 12]


@pytest.mark.parametrize("mask_in", ["obs", "info"])
def test_a_turn_holds_until_its_outcome_which_gets_the_rewards_since_the_move(mask_in):
    """The heap goes 4, 2, 1, 0: the first player takes two stones, and then each takes one."""

    def act(obs, slots, first):
        seen.append((np.isin([0, 1], slots).tolist(), pool.obs[-2].tolist(), pool.obs[-1].tolist()))
        heap = pool.obs[-2][slots]
        return (heap == 4).astype(int), {"heap": heap}

    seen = []
    with closing(Pool([partial(Nim, 4, 0.125, mask_in)], 0, options=Options(strict=True))) as pool:
        assert (pool.mask, pool.size, pool.can_be_absent) == (f"{mask_in}:action_mask", 2, True)
        collector = Collector(pool, 1, 0.5)
        collector.resume(0)
        caller = Caller(collector, act, stateful=True, copy=True)
        rollouts = [caller.rollout() for _ in range(4)]

    def over_time(read):
        return [read(rollout)[0].tolist() for rollout in rollouts]

    assert seen == [
        ([True, False], [4, 0], [[1, 1], [1, 1]]),
        ([False, True], [4, 2], [[1, 1], [1, 1]]),
        ([True, False], [1, 2], [[1, 0], [1, 1]]),
        ([True, False], [4, 2], [[1, 1], [1, 1]]),
    ]
    assert over_time(lambda rollout: rollout.present) == [[0, 0], [1, 0], [1, 1], [0, 0]]
    assert over_time(lambda rollout: rollout.first) == [[1, 1], [1, 1], [0, 1], [1, 1]]
    assert over_time(lambda rollout: rollout.rewards) == [[0, 0], [0.125, 0], [1, 0.25 + 0.125 - 1], [0, 0]]
    assert over_time(lambda rollout: rollout.terminated) == [[0, 0], [0, 0], [1, 1], [0, 0]]
    assert over_time(lambda rollout: rollout.actions)[1:3] == [[1, 0], [0, 0]]
    assert over_time(lambda rollout: rollout.extras["heap"])[1:3] == [[4, 2], [1, 2]]
    assert rollouts[2].episodes == [{"return": 1.125, "length": 2, "env": 0}, {"return": -0.625, "length": 1, "env": 1}]


def test_cutting_a_game_truncates_everyone_in_it():
    rollout = rollout_of([partial(Nim, 50, 1)], 0, 5, lambda mask, heap, _: [0, 0], max_episode_steps=2)
    assert rollout.episodes == [{"return": 2, "length": 2, "env": env, "cut": 1} for env in (0, 1)]
    assert rollout.truncated.tolist() == [[t == 3] * 2 for t in range(5)]
    assert (rollout.final_obs[1].tolist(), rollout.obs[1][4, 0]) == ([46, 46], 50)


def test_connect_four_by_its_id_credits_the_last_move_of_each_player():
    def act(obs):
        return (obs["action_mask"] * rng.random(obs["action_mask"].shape)).argmax(1), {}

    rng = np.random.default_rng(0)
    with make_vec("classic/connect_four-v3", num_envs=2, workers=0) as envs:
        rollout = next(collect(envs, act, length=100, seed=0, next_obs=True))
    present, over = rollout.present, rollout.terminated
    added = (rollout.next_obs["observation"] - rollout.obs["observation"]).sum((2, 3))  # [T, B, own and the other's]
    assert (added[present & ~over] == [1, 1]).all()
    assert (added[rollout.rewards == 1] == [1, 0]).all()
    assert (added[rollout.rewards == -1] == [1, 1]).all()
    assert (rollout.rewards == 1).sum() == (rollout.rewards == -1).sum() == over.sum() / 2 > 5
    column = (rollout.next_obs["observation"] - rollout.obs["observation"])[..., 0].sum(2).argmax(-1)
    np.testing.assert_array_equal(column[present], rollout.actions[present])


class Unequal(Relay):
    def observation_space(self, agent):
        return spaces.Discrete(len(agent))


class Undeclared(Counters):
    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.metadata = {}


@pytest.mark.parametrize(
    ("env", "options", "cause"),
    [
        (lambda: Counters(2), {}, "returned a vector env, Counters. Pass batched=True"),
        (lambda num_envs: OneCounter(), {"batched": True}, "must return a gymnasium VectorEnv"),
        (OneCounter, {"batched": True}, "takes no argument 'num_envs'"),
        (lambda num_envs: Counters(3), {"batched": True}, "given num_envs=4, and returned 3"),
        (Undeclared, {"batched": True}, "autoreset_mode"),
        ("Pendulum-v1", {"batched": True}, "no vector_entry_point"),
        (Counters, {"batched": True, "autoreset_mode": "SameStep"}, "its own autoreset_mode, NextStep"),
        (Counters, {"batched": True, "batch_size": 2}, "step 4 at a time"),
        (Unequal, {}, r"observation_space of 'late' is Discrete\(4\).*padding"),
    ],
)
def test_what_cannot_be_a_backend_is_told_why(env, options, cause):
    with pytest.raises((ValueError, WorkerError), match=cause):
        make_vec(env, num_envs=4, workers=0, **options)


def test_a_bad_value_names_its_copy_or_its_agent():
    class Spoilt(Counters):
        def step(self, actions):
            self.bonus = np.where(self.ids == 3, np.nan, 0)
            return super().step(actions)

    class Blind(Relay):
        def observe(self, agents):
            return {agent: np.full(2, np.inf if agent == "late" else 0) for agent in agents}

    with pytest.raises(WorkerError, match=r"^env 3 \(worker 1\): its reward is not finite"):
        rollout_of([Spoilt] * 4, 2, 1, lambda obs: np.zeros(len(obs), int), batched=True)
    with pytest.raises(WorkerError, match=r"^agent 'late' of env 0: its observation is not finite"):
        rollout_of([Blind], 0, 4, lambda obs: np.zeros(len(obs), int))


class MaskedRelay(Relay):
    """Only the agent `masked` has an action mask. The infos begin with a key that is no agent."""

    def __init__(self, masked):
        super().__init__()
        self.masked = masked

    def infos(self):
        return {"common": {}} | {a: {"action_mask": [0, 1]} if a == self.masked else {} for a in self.agents}

    def reset(self, seed=None, options=None):
        return super().reset()[0], self.infos()

    def step(self, actions):
        return *super().step(actions)[:4], self.infos()


@pytest.mark.parametrize(("masked", "mask"), [("early", ""), ("whole", ""), ("late", "info:action_mask")])
def test_any_agents_info_mask_is_used_and_the_other_agents_are_free(masked, mask):
    rollout = rollout_of([partial(MaskedRelay, masked)], 0, 6, lambda *_: [1] * 3, mask=mask)
    for slot, agent in enumerate(Relay.possible_agents):
        masks = rollout.obs[1][rollout.present[:, slot], slot]
        assert np.unique(masks, axis=0).tolist() == [[0, 1] if agent == masked else [1, 1]]


class Levels(BaseWrapper):
    level = 1

    def legal_moves(self, agent):
        return [1, 0]


@pytest.mark.parametrize("convert", [aec_to_parallel, turn_based_aec_to_parallel, None])
def test_attributes_and_methods_are_found_beneath_conversions_but_not_in_a_simulator(convert):
    game = Nim()
    game.metadata = {"is_parallelizable": True}
    game.render_mode = None
    game.env = SimpleNamespace(speed=0)
    wrapper = Levels(game)
    env = convert(wrapper) if convert else parallel_to_aec(BaseParallelWrapper(aec_to_parallel(wrapper)))
    with closing(Pool([lambda: env], 0, options=Options(mask="method:legal_moves"))) as pool:
        for name, value in {"level": 2, "speed": 3, "render_mode": "ansi"}.items():
            pool.set_attr(name, value)
            assert pool.call(name) == (value,)
        assert (wrapper.level, game.speed, game.env.speed, game.render_mode) == (2, 3, 0, "ansi")
        assert pool.call("legal_moves", "first") == ([1, 0],)
        Collector(pool, 1, 1).resume(0)
        assert pool.obs[-1][0].tolist() == [1, 0]


class ChosenRowsOnly(Counters):
    """As EnvPool does, it returns only the rows that a reset_mask chose."""

    def reset(self, *, seed=None, options=None):
        obs, info = super().reset(seed=seed, options=options)
        rows = (options or {}).get("reset_mask", slice(None))
        return obs[rows], {"stats": {"episode": obs[rows, 0]}, "legal": info["legal"][rows]}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("env", [Counters, ChosenRowsOnly])
def test_a_reset_mask_restarts_only_the_chosen_copies_and_the_info_says_which(env, workers):
    chosen = np.array([False, True, False, False])
    with make_vec(env, num_envs=4, workers=workers, batched=True) as envs:
        envs.reset(seed=0)
        envs.step([0] * 4)
        obs, info = envs.reset(options={"reset_mask": chosen})
    assert obs.tolist() == [[0, 1], [1, 0], [0, 1], [0, 1]]
    assert info["_legal"].tolist() == chosen.tolist()
    assert info["legal"][1].tolist() == [False, True, True]


def test_a_reset_mask_that_the_env_ignores_is_refused_unless_it_takes_whole_workers():
    with make_vec("CartPole-v1", num_envs=4, workers=2, batched=True) as envs:
        before = envs.reset(seed=0)[0]
        after = envs.reset(options={"reset_mask": np.arange(4) < 2})[0]
        assert (before != after).any(1).tolist() == [True, True, False, False]
        with pytest.raises(WorkerError, match="CartPoleVectorEnv ignores reset_mask"):
            envs.reset(options={"reset_mask": np.arange(4) < 1})


def test_each_copy_of_ale_pys_vector_env_gets_its_own_seed():
    def starts(envs, seed, **options):
        return envs.reset(seed=seed, options=options)[1]["episode_frame_number"].tolist()

    with make_vec("ALE/Pong-v5", num_envs=2, workers=0, batched=True, env_kwargs={"num_threads": 1}) as envs:
        three, four = starts(envs, 3)
        assert three != four
        assert starts(envs, [4, 3]) == [four, three]
        assert starts(envs, 3, reset_mask=np.array([False, True])) == [four, four]
        assert starts(envs, [3, None])[0] == three


def test_a_pettingzoo_id_is_parallel_if_it_can_be_unless_env_type_chooses():
    assert find_spec("classic/tictactoe-v3") is None
    for name in ("classic/tictactoe-v3", "classic/tictactoe_v3", "classic/tictactoe", "pettingzoo:classic/tictactoe"):
        assert isinstance(factory_for(name)(), AECEnv)
    assert isinstance(factory_for("classic/rps-v2")(), ParallelEnv)
    game = factory_for("classic/rps-v2", {"env_type": "aec", "num_actions": 5})()
    assert isinstance(game, AECEnv)
    assert game.action_space("player_0").n == 5
    for name, options, cause in (
        ("classic/tictactoe-v3", {"env_kwargs": {"env_type": "parallel"}}, "must be 'aec'"),
        ("classic/tictactoe-v3", {"batched": True}, "cannot be batched"),
        ("classic/tictacto-v3", {}, "Did you mean 'classic/tictactoe-v3'"),
    ):
        with pytest.raises(ValueError, match=cause):
            make_vec(name, **options)


def test_the_error_for_unequal_spaces_names_wrappers_that_exist():
    with pytest.raises(WorkerError) as caught:
        make_vec(Unequal, workers=0)
    names = re.findall(r"Pad\w+", str(caught.value))
    assert len(names) == 4
    assert set(names) <= set(dir(wrappers))
