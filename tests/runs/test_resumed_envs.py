"""A resume and an evaluation use the env that was trained on, and keep only what still holds for it."""

import shutil
from functools import partial

import pytest
import torch
from support import ROOT, succeed
from toys import Counter

import asyncrl
from asyncrl.algos import PPO

GAMES = ROOT / "tests" / "toy_games.py"
TINY = {"num_envs": 4, "rollout": 32, "hidden": 4, "epochs": 1, "minibatches": 1}
WAGE = """
import asyncrl, gymnasium as gym
PAY = {}
class Wage(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None): return 0, {{}}
    def step(self, action): return 0, PAY, True, False, {{}}
if __name__ == "__main__":
    PAY += 1
    asyncrl.run(Wage, steps=8, workers=0, out="run")
    print(asyncrl.evaluate("run", workers=0)["mean_return"])
"""
train = partial(asyncrl.run, workers=0, settings=TINY)


def test_a_class_from_a_file_is_remembered(tmp_path):
    train(Counter, steps=128, env_kwargs={"length": 3}, out=tmp_path)
    assert asyncrl.evaluate(tmp_path, episodes=2)["mean_length"] == 3
    assert asyncrl.run(resume=tmp_path, steps=256).metrics["mean_length"] == 3


def test_a_scripts_own_class_is_scored_as_the_script_has_set_it_up(tmp_path):
    (tmp_path / "wage.py").write_text(WAGE.format(1.0))
    assert float(succeed(tmp_path / "wage.py", module=None, cwd=tmp_path)) == 2


def test_scores_from_before_an_edit_to_the_envs_file_count_for_nothing(tmp_path):
    (file := tmp_path / "wage.py").write_text(WAGE.format(10.0))
    assert train(f"{file}:Wage", steps=256, target_return=5, out=tmp_path / "run").steps == 128
    file.write_text(WAGE.format(1.0))
    result = asyncrl.run(resume=tmp_path / "run")
    assert (result.steps, result.mean_return, result.reached_target) == (256, 1, False)
    assert [torch.load(tmp_path / "run" / name)["best"][1] for name in ("best-128.pt", "best.pt")] == [10, 1]


def test_a_built_in_env_keeps_its_scores(tmp_path):
    first = train("FrozenLake-v1", steps=10**6, target_return=0, out=tmp_path)
    assert asyncrl.run(resume=tmp_path).steps == first.steps


def of_length(length):
    return lambda: Counter(length)


@pytest.mark.filterwarnings("ignore:.*not restored", "ignore:this run made no update")
@pytest.mark.parametrize(
    ("first", "then", "is_same"),
    [
        (lambda: Counter(3), lambda: Counter(3), True),
        (lambda: Counter(3), lambda: Counter(4), False),
        (partial(Counter, 3), partial(Counter, 4), False),
        (of_length(3), of_length(4), False),
    ],
)
def test_a_replay_memory_is_kept_for_the_same_factory_and_not_for_another(tmp_path, first, then, is_same):
    settings = {"num_envs": 2, "rollout": 4, "hidden": 4, "save_replay": True, "replay_start": 32, "batch_size": 4}
    train(first, algo="dqn", steps=32, settings=settings, out=tmp_path)
    assert (asyncrl.run(then, resume=tmp_path, steps=40).metrics["q_loss"] is not None) == is_same


def test_an_old_replay_memory_is_restored(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/format-2-more/sac-soap-replay", tmp_path / "run")
    asyncrl.run(resume=folder, steps=112)
    assert torch.load(folder / "replay.pt")[0]["counts"][1] == 112


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ({"teams": {"a": ["player_0"], "b": ["player_1"]}}, {"teams": {"a": ["player_1"], "b": ["player_0"]}}),
        (
            {"teams": {"a": ["player_0"], "b": ["player_1"]}, "players": {"b": "random"}},
            {"teams": {"a": ["player_1"], "b": ["player_0"]}},
        ),
    ],
)
def test_a_resume_gives_no_agent_another_teams_weights(tmp_path, first, then):
    train(f"{GAMES}:Kuhn", steps=1, settings=TINY | first, out=tmp_path)
    with pytest.raises(ValueError, match=r"player_1 would get the weights of a, which has player_0|cannot be b, a"):
        asyncrl.run(resume=tmp_path, steps=500, settings=then)


def test_an_optimizer_that_a_resume_would_lose_is_refused(tmp_path):
    class Late(PPO):
        def learn(self, rollout):
            self.extra = torch.optim.SGD(self.policy.parameters())
            return {}

    with pytest.warns(RuntimeWarning, match="no update"):
        train(Counter, algo=Late, steps=128, out=tmp_path)
    with pytest.raises(ValueError, match="extra cannot be resumed, since the algorithm's constructor"):
        asyncrl.run(resume=tmp_path, steps=256)
