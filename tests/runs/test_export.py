"""An export acts as its policy does, where asyncrl cannot be imported."""

import pickle

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from parts import algorithm
from support import python
from torch import nn
from torch.nn.utils import prune
from torch.utils._pytree import tree_map

import asyncrl
from asyncrl.cli import main

SMALL = {"num_envs": 2, "rollout": 16, "lr": 0.01}
# It plays each episode's observations one at a time, with the state that the file itself gave.
PLAYER = """
    import pickle, sys
    sys.modules["asyncrl"] = sys.modules["torch"] = None
    import numpy as np, onnxruntime

    def runner(name):
        session = onnxruntime.InferenceSession(name)
        assert {each.shape[0] for each in session.get_inputs()} == {"batch"}
        return lambda x: dict(zip([each.name for each in session.get_outputs()], session.run(None, x)))

    played = {}
    for name, (episodes, state_size) in pickle.load(open("episodes.pkl", "rb")).items():
        run, played[name] = runner(name), []
        for episode in episodes:
            state = {"state": np.zeros((1, state_size), np.float32)} if state_size else {}
            for inputs in episode:
                outputs = run(inputs | state)
                state = {"state": outputs.pop("next_state")} if state else {}
                played[name].append({key: x for key, x in outputs.items() if key.startswith("best_")})
    pickle.dump(played, open("played.pkl", "wb"))
"""


class Drawn(gym.Env):
    """Its observations are random, and so is the mask of three actions in its info."""

    def __init__(self, observations, actions):
        self.observation_space, self.action_space = observations, actions

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.left = 12
        return self.observation_space.sample(), {"legal": np.arange(3) != self.np_random.integers(3)}

    def step(self, action):
        self.left -= 1
        legal = np.arange(3) != self.np_random.integers(3)
        return self.observation_space.sample(), self.np_random.random(), self.left == 0, False, {"legal": legal}


def nested():
    view, far = spaces.Box(0, 255, (17, 20, 3), np.uint8), spaces.Box(1e9, 1e9 + 1, (2,), np.float64)
    return Drawn(spaces.Dict(view=view, far=far, day=spaces.Discrete(7)), spaces.Discrete(3, start=2))


def mixed():
    actions = spaces.Dict(push=spaces.Box(0.1, 0.3, (2,), np.float64), keys=spaces.MultiBinary(2))
    return Drawn(spaces.Tuple([spaces.Box(-1, 1, (3,)), spaces.MultiBinary(2)]), actions)


def by_name(root, value, space):
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys = space.keys() if isinstance(space, spaces.Dict) else range(len(space))
        return {name: x for key in keys for name, x in by_name(f"{root}.{key}", value[key], space[key]).items()}
    return {root: np.asarray(value, space.dtype)[None]}


def play(policy, env, seed):
    (obs, info), state, over = env.reset(seed=seed), None, False
    while not over:
        mask = info["legal"] if policy.mask_source else None
        action, state = policy.act(obs, state, mask, deterministic=True)
        inputs = by_name("obs", obs, env.observation_space) | ({} if mask is None else {"mask": mask[None]})
        yield inputs, action
        obs, _, terminated, truncated, info = env.step(action)
        over = terminated or truncated


def test_onnx_exports_act_as_their_policies_over_whole_episodes(tmp_path):
    cases = {"lstm.onnx": (nested, {"lstm": 8, "mask": "info:legal"}), "mixed.onnx": (mixed, {})}
    episodes, expected = {}, {}
    for name, (make, settings) in cases.items():
        policy = asyncrl.run(make, steps=64, workers=0, seed=1, settings=SMALL | settings).policy
        asyncrl.export(policy, tmp_path / name)
        played = [list(play(policy, make(), seed)) for seed in range(3)]
        episodes[name] = [[inputs for inputs, _ in episode] for episode in played], policy.state_size
        space = make().action_space
        expected[name] = [by_name("best_action", action, space) for episode in played for _, action in episode]
    assert {path.name for path in tmp_path.iterdir()} == set(cases)
    (tmp_path / "episodes.pkl").write_bytes(pickle.dumps(episodes))
    python(PLAYER, cwd=tmp_path)
    for name, steps in pickle.loads((tmp_path / "played.pkl").read_bytes()).items():
        torch.testing.assert_close(steps, expected.pop(name), atol=1e-5, rtol=1e-5)
    assert not expected


def test_the_command_writes_a_program_of_sac_that_acts_as_its_policy(tmp_path, capfd):
    settings = SMALL | {"algo": "sac", "replay_start": 32, "hidden": (16,)}
    policy = asyncrl.run("Pendulum-v1", steps=64, workers=0, seed=1, settings=settings, out=tmp_path).policy
    assert main(["export", str(tmp_path), str(tmp_path / "sac.pt")]) == 2
    assert ".onnx file, or a .pt2" in capfd.readouterr().err
    assert main(["export", str(tmp_path), str(tmp_path / "sac.pt2"), "--checkpoint", "latest"]) == 0
    assert capfd.readouterr().out == "input obs: float32 [batch, 3]\noutput action: float32 [batch, 1]\n"
    program = torch.export.load(tmp_path / "sac.pt2")
    assert not [node for node in program.graph.nodes if "asyncrl" in str(node.target)]
    inputs, actions = zip(*play(policy, gym.make("Pendulum-v1"), 0), strict=True)
    found = program.module()({"obs": torch.tensor(np.concatenate([each["obs"] for each in inputs]))})
    torch.testing.assert_close(found["action"].numpy(), np.stack(actions))


class Counting(nn.Module):
    """An export freezes its count, and so is not the same function."""

    def __init__(self, space):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return 50 * (x + self.calls).sin()


def test_an_export_that_differs_from_its_policy_is_not_written(tmp_path):
    policy = asyncrl.run("Pendulum-v1", steps=32, workers=0, seed=1, settings=SMALL, model=Counting).policy
    (tmp_path / "policy.pt2").write_text("the last export")
    with pytest.raises(ValueError, match=r"was not written.*its action differs from the policy's"):
        asyncrl.export(policy, tmp_path / "policy.pt2")
    assert (tmp_path / "policy.pt2").read_text() == "the last export"


def test_a_policy_that_was_pruned_after_training_is_exported(tmp_path):
    policy = asyncrl.run("CartPole-v1", steps=32, workers=0, seed=1, settings=SMALL).policy.requires_grad_()
    prune.l1_unstructured(policy.actor.layer0, "weight", 0.5)
    asyncrl.export(policy, tmp_path / "pruned.pt2")
    obs = torch.randn(20, 4, generator=torch.Generator().manual_seed(0))
    found = torch.export.load(tmp_path / "pruned.pt2").module()({"obs": obs})
    assert torch.equal(found["best_action"], policy(obs, deterministic=True))


def runner(path):
    if path.suffix == ".pt2":
        module = torch.export.load(path).module()
        return lambda inputs: {key: x.numpy() for key, x in module(tree_map(torch.tensor, inputs)).items()}
    session = onnxruntime.InferenceSession(path)
    names = [each.name for each in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))


@pytest.mark.parametrize("name", ["policy.onnx", "policy.pt2"])
def test_an_export_samples_as_its_policy_is_scored(tmp_path, name):
    policy = algorithm("ppo", actions=spaces.Discrete(3), mask="info:legal").policy
    asyncrl.export(policy, tmp_path / name)
    inputs = {"obs": np.ones((20_000, 3), np.float32), "mask": np.tile([True, False, True], (20_000, 1))}
    run, wanted = runner(tmp_path / name), policy.probabilities(np.ones(3), mask=[1, 0, 1])
    first, second = run(inputs), run(inputs)
    assert wanted.max() < 0.95 and np.bincount(first["action"]) / 20_000 == pytest.approx(wanted, abs=0.02)
    assert 1 not in first["action"] and (first["action"] != second["action"]).any()
    assert (first["best_action"] == wanted.argmax()).all()


@pytest.mark.parametrize("name", ["policy.onnx", "policy.pt2"])
def test_keys_that_share_a_dotted_name_and_parts_of_size_0(tmp_path, name):
    def box(*shape):
        return spaces.Box(-1, 1, shape)

    space = spaces.Dict({"arm.angle": box(2), "arm": spaces.Dict(angle=box(3)), "none": box(0), "it's": box(0, 3)})
    policy = asyncrl.run(lambda: Drawn(space, space), steps=64, workers=0, seed=1, settings=SMALL).policy
    asyncrl.export(policy, tmp_path / name)
    obs = space.sample()
    action = policy.act(obs)[0]

    def named(root, x):
        clashing = {f"{root}.arm.angle": x["arm"]["angle"][None], f"{root}.arm.angle_": x["arm.angle"][None]}
        return clashing | {f"{root}.none": x["none"][None], f"{root}.it_s": x["it's"][None]}

    torch.testing.assert_close(runner(tmp_path / name)(named("obs", obs)), named("action", action))
