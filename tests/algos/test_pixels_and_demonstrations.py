"""SAC from pictures, stacks of frames, demonstrations, and starting from a cloned policy."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from parts import BOX, algorithm, weights
from support import ROOT, succeed
from toys import Counter

import asyncrl
from asyncrl.algos import DQN, SAC, Transitions
from asyncrl.nets.encoders import shifted

PICTURE = spaces.Box(0, 255, (2, 16, 16), np.uint8)


@pytest.mark.parametrize("channels_first", [False, True])
def test_each_image_is_shifted_as_a_whole_by_every_offset_within_the_limit(channels_first):
    images = torch.zeros(400, 3, 20, 24)
    images[:, :, 8, 9] = torch.tensor([1.0, 2, 3])
    moved = (
        shifted(images, 0.1, True)
        if channels_first
        else shifted(images.permute(0, 2, 3, 1), 0.1, False).permute(0, 3, 1, 2)
    )
    assert moved.shape == images.shape and torch.equal(moved[:, 2], 3 * moved[:, 0])
    places = moved[:, 0].nonzero()
    assert len(places) == 400
    assert set(map(tuple, places[:, 1:].tolist())) == {(8 + a, 9 + b) for a in range(-2, 3) for b in range(-2, 3)}


@pytest.mark.parametrize("frozen", ["critic_optimizer", "actor_optimizer"])
def test_only_the_critics_train_the_one_encoder(frozen):
    made = algorithm("sac", PICTURE, BOX, hidden=(8,), shared_encoder=True, shift=0.1, convs=((4, 4, 2),))
    getattr(made, frozen).lr.zero_()
    before, obs = [weights(made.policy.encoder), weights(made.policy.actor)], torch.randint(255, (8, 2, 16, 16)).byte()
    made.update(Transitions([obs], torch.rand(8, 3), *torch.rand(2, 8), [obs.flip(0)], torch.ones(8)))
    is_same = list(map(torch.equal, before, [weights(made.policy.encoder), weights(made.policy.actor)]))
    assert is_same == [frozen == "critic_optimizer", frozen == "actor_optimizer"]
    assert not hasattr(made.critics, "encoder") and made.policy.encoder.shift == 0


class Reusing(gym.Env):
    """Counts its steps in one array, and allows one action, which it changes at each step."""

    observation_space = spaces.Dict(time=spaces.Box(0, 9, (1,)), action_mask=spaces.MultiBinary(2))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.obs = {"time": np.zeros(1, np.float32), "action_mask": np.int8([1, 0])}
        return self.obs, {}

    def step(self, action):
        assert self.obs["action_mask"][action]
        self.obs["time"] += 1
        self.obs["action_mask"] ^= 1
        return self.obs, 1.0, self.obs["time"][0] == 5, False, {}


@pytest.mark.parametrize("keys", [None, ["time"]])
def test_frames_are_stacked_for_any_env_but_its_mask_is_not(keys, tmp_path):
    class Watching(DQN):
        def learn(self, rollout):
            for batch in self.replay.batches():
                found = self.policy.named(batch.obs)
                stacks.update(map(tuple, (found if keys else found["time"])[..., 0].tolist()))
                yield {}

    def bare():
        env = gym.wrappers.TransformAction(Reusing(), lambda action: int(env.unwrapped.obs["action_mask"][1]), None)
        return gym.wrappers.TransformObservation(env, lambda obs: obs["time"], Reusing.observation_space["time"])

    stacks, env, settings = set(), bare if keys else Reusing, {"frame_stack": 3, "num_envs": 2, "replay_start": 20}
    asyncrl.run(env, algo=Watching, steps=200, workers=0, settings=settings, out=tmp_path)
    assert stacks == {(0, 0, 0), (0, 0, 1), (0, 1, 2), (1, 2, 3), (2, 3, 4)}
    assert asyncrl.evaluate(tmp_path, env=env, episodes=1, workers=0)["mean_return"] == 5


@pytest.mark.parametrize("settings", [{}, {"priority_alpha": 0.6}, {"priority_alpha": 0.6, "learners": 2}])
def test_demonstrations_outlast_the_memory_and_a_resume_and_are_a_quarter_of_each_batch(settings, tmp_path):
    class Shown(DQN):
        def __init__(self, config, context):
            super().__init__(config, context)
            obs = np.full((30, *context.spaces[0].shape), -7, np.float32)
            self.replay.add([obs], np.zeros((30, 1), int), np.ones(30), [obs], np.arange(30) % 3 == 2)

        def update(self, batch):
            share = (batch.obs[0][:, 0] == -7).float().mean()
            stats, errors = super().update(batch)
            return stats | {"shown": share}, errors

    rows, workers = [], {} if "learners" in settings else {"workers": 0}
    settings = settings | {"replay_size": 100, "replay_start": 40, "batch_size": 16, "num_envs": 4, "log_seconds": 0}
    for steps in (800, 1200):
        asyncrl.run(
            Counter,
            algo=Shown,
            steps=steps,
            settings=settings,
            out=tmp_path,
            resume=True,
            callback=rows.append,
            **workers,
        )
    shares = [row["shown"] for row in rows if row.get("shown") is not None]
    assert len(shares) > 15 and set(shares) == {0.25}


@pytest.mark.learns
def test_demonstrations_solve_a_sparse_task():
    path = ROOT / "examples" / "demonstrations.py"
    assert asyncrl.run(
        f"{path}:Maze", algo=f"{path}:Shown", steps=40_000, target_return=0.9, workers=0, seed=2
    ).reached_target


@pytest.mark.learns
def test_sac_goes_on_from_a_clone_without_falling_back():
    assert float(succeed(ROOT / "examples" / "warm_start.py", "sac", module=None).split()[-1]) > -230


def test_with_init_ppos_critic_learns_first_and_sac_stays_near_its_start():
    def moved(algo, steps, stop, **settings):
        options = {
            "algo": algo,
            "workers": 0,
            "seed": 1,
            "settings": {"num_envs": 4, "rollout": 8, "log_seconds": 0} | settings,
        }
        start = asyncrl.run("Pendulum-v1", steps=32, **options).policy
        end = asyncrl.run(
            "Pendulum-v1", steps=steps, init=start, callback=lambda row: row["steps"] >= stop, **options
        ).policy
        obs = np.random.default_rng(0).uniform(-1, 1, (50, 3)).astype(np.float32)
        return abs(end.act(obs)[0] - start.act(obs)[0]).mean(), start, end

    class Free(SAC):
        fine_tuning = {}  # noqa: RUF012

    _, start, end = moved("ppo", 1000, 160)
    assert torch.equal(weights(start.actor), weights(end.actor))
    assert not torch.equal(weights(start.critic), weights(end.critic))
    _, start, end = moved("ppo", 1000, 320)
    assert not torch.equal(weights(start.actor), weights(end.actor))
    assert 3 * moved("sac", 3000, 3000, replay_start=100)[0] < moved(Free, 3000, 3000, replay_start=100)[0]
