"""Several policies in one run: teams, fixed players, the pool of snapshots, matches, and what an algorithm sees."""

import json
import math
import os
import signal
import time
from functools import partial
from typing import ClassVar

import numpy as np
import pytest
import torch
from fake_gpu import FakeGPU
from gymnasium import spaces
from support import ROOT, as_json, launched, wait_until
from toy_games import Fold, Kuhn, Nim, Relay, Signal, kuhn_exploitability

import asyncrl
from asyncrl.algos import PPO
from asyncrl.cli import main
from asyncrl.runs.folder import read_run
from asyncrl.runs.metrics import read_metrics
from asyncrl.runs.plot import draw
from asyncrl.runs.teams import snapshots_in
from asyncrl.sampler.backends.roles import Role
from asyncrl.sampler.backends.slots import Traits
from asyncrl.train.games.lineup import lineup_for
from asyncrl.train.games.matches import wilson_interval
from asyncrl.train.games.opponents import Snapshots
from asyncrl.train.games.players import RandomPlayer

pytestmark = pytest.mark.filterwarnings("ignore:the setting")
GAMES = ROOT / "tests" / "toy_games.py"
SMALL = {"num_envs": 4, "rollout": 6, "hidden": 8, "log_seconds": 0}


def train(env, steps=100, settings=(), workers=0, **options):
    return asyncrl.run(env, steps=steps, workers=workers, seed=1, settings=SMALL | dict(settings), **options)


def same_weights(a, b):
    return all(map(torch.equal, a.state_dict().values(), b.state_dict().values()))


def perfect(obs):
    """Plays Nim as well as it can be played."""
    return int(obs["heap"] % 3 == 2)


def teams_of(sizes, asked=(), players=()):
    roles = tuple(Role(spaces.Discrete(size), spaces.Discrete(2), "") for size in sizes.values())
    lineup = lineup_for(Traits(None, None, {}, None, "", names=tuple(sizes), roles=roles), asked, dict(players))
    return {team: " ".join(lineup.names[agent] for agent in agents) for team, agents in lineup.teams.items()}


TAG = {"adversary_0": 1, "adversary_1": 1, "agent_0": 2}
EQUAL = {"red_0": 1, "red_1": 1, "blue_0": 1}


@pytest.mark.parametrize(
    ("sizes", "options", "teams"),
    [
        (TAG, {}, {"adversary": "adversary_0 adversary_1", "agent": "agent_0"}),
        (EQUAL, {}, {"shared": "red_0 red_1 blue_0"}),
        ({"a_0": 1, "a_1": 2, "a_2": 1}, {}, {"a_0": "a_0 a_2", "a_1": "a_1"}),
        (EQUAL, {"asked": ("red", "blue")}, {"red": "red_0 red_1", "blue": "blue_0"}),
        (EQUAL, {"asked": {"odd": ["red_1", "blue"]}}, {"red_0": "red_0", "odd": "red_1 blue_0"}),
        (EQUAL, {"players": {"blue": "random"}}, {"red": "red_0 red_1", "blue": "blue_0"}),
        (EQUAL, {"asked": ["red"], "players": {"red_1": 0}}, {"red": "red_0", "red_1": "red_1", "blue": "blue_0"}),
    ],
)
def test_agents_are_grouped_by_their_names_and_spaces_or_by_hand(sizes, options, teams):
    assert list(teams_of(sizes, **options).items()) == list(teams.items())


@pytest.mark.parametrize(
    ("env", "settings", "cause"),
    [
        (Signal, {"teams": "runer"}, "Did you mean 'runner'"),
        (Signal, {"teams": {"all": ["caller", "runner"]}}, "caller_0 and runner_0 cannot both be in the team all"),
        (Signal, {"teams": "runner,runner_1"}, "runner_1 in two teams"),
        (Signal, {"teams": {"a@b": "runner"}}, "a name with no @"),
        (Signal, {"players": {"caller": "random", "runner": "random"}}, "none would learn"),
        (Signal, {"players": {"runner": "random", "runner_0": "random"}}, "an agent in common"),
        (Signal, {"players": {"caller": "randon"}}, "there is no randon"),
        (Signal, {"players": {"caller": 3}}, "a player is random, .* got 3"),
        (Signal, {"players": {"caller": lambda obs: 7}}, "caller's player, 7, is outside the action space"),
        (partial(Signal, masked=True), {"players": {"runner": lambda obs: 3}}, "ruled out by the action mask"),
        (Relay, {"pool": 2}, "a pool needs a game of two sides"),
        (Nim, {"pool": 2, "num_envs": 1}, "num_envs to be at least 2"),
    ],
)
def test_a_bad_lineup_is_told_why_and_leaves_no_folder(tmp_path, env, settings, cause):
    with pytest.raises(ValueError, match=cause):
        train(env, settings=settings, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_team_settings_are_named_where_they_do_nothing():
    with pytest.warns(UserWarning, match="pool has no effect here: the env is no PettingZoo game"):
        train("CartPole-v1", 1, {"pool": 2})


@pytest.mark.parametrize("algo", ["ppo", f"{ROOT}/examples/mappo.py:MAPPO"])
@pytest.mark.learns
def test_two_teams_with_unequal_spaces_learn_to_talk(tmp_path, told, algo):
    settings = {"num_envs": 16, "hidden": 32, "lr": 0.003, "gamma": 0.9}
    result = train(f"{GAMES}:Signal", 12_000, settings, algo=algo, env_kwargs={"masked": True}, out=tmp_path)
    assert "caller (caller_0) learns; runner (runner_0, runner_1) learns" in told.text
    assert {"caller/entropy", "runner/entropy", "caller/mean_return"} < set(result.metrics)
    scores = asyncrl.evaluate(tmp_path, episodes=400, deterministic=True)
    # Guessing earns 1. With two words for the three colours, where some seeds stay, it is 5 / 3, and at best 7 / 3.
    assert scores["games"] == 400 and scores["runner/mean_return"] > 1.45
    assert same_weights(asyncrl.load(tmp_path, team="runner", checkpoint="latest"), result.policies["runner"])
    assert asyncrl.load(f"{tmp_path}@caller_0").act(2)[0] in range(3)
    with pytest.raises(ValueError, match="a policy for each of caller, runner"):
        asyncrl.load(tmp_path)
    panels = [panel.get_ylabel() for panel in draw([tmp_path], "steps", None).axes]
    assert panels == ["mean_return", "caller/mean_return", "runner/mean_return"]


class Eager(asyncrl.Algorithm):
    """Always takes action 1, and keeps every rollout."""

    def __init__(self, config, context):
        super().__init__(config, context)
        self.policy, self.rollouts = context.policy(), []
        self.made.append(self)

    def act(self, obs, state):
        return torch.ones(len(obs[0]), 1, dtype=torch.long), state, {}

    def learn(self, rollout):
        self.rollouts.append(rollout)


@pytest.fixture
def made():
    Eager.made = []
    return Eager.made


@pytest.mark.parametrize("workers", [0, 2])
def test_each_team_has_exactly_its_own_steps_returns_and_normaliser(made, workers):
    result = train(Relay, 11 * 4 * 3, {"teams": "early,whole,late"}, workers, algo=Eager)
    assert (result.steps, result.episodes) == (11 * 4 * 3, 4 * 3)
    for number, (team, length) in enumerate({"early": 2, "whole": 6, "late": 3}.items()):
        assert result.metrics[f"{team}/mean_return"] == (number + 1) * length
        normalizer = result.policies[team].encoder.inputs[0]
        assert (normalizer.count, normalizer.mean[0]) == (length * 4 * 3, number)
        ends = made[number].rollouts[0].ends
        assert ends.obs[0][4:].tolist() == [[number, 6]] * (4 if number else 0)  # These are the true last ones.


def test_a_team_with_no_outcome_in_a_rollout_learns_nothing_and_misses_no_period(made):
    class Periodic(Eager):
        def learn(self, rollout):
            assert rollout.present.any()
            self.rollouts.append(self.context.every(44))

    train(Relay, 44 * 3 + 1, {"teams": "early,late", "rollout": 1}, algo=Periodic)
    assert sum(made[0].rollouts) == 3 and len(made[0].rollouts) == 7


@pytest.mark.parametrize(
    ("algo", "settings"), [("a3c", {}), ("pqn", {}), ("dqn", {"replay_start": 20}), ("ppo", {"lstm": 4})]
)
def test_every_kind_of_algorithm_trains_teams_against_a_pool_and_resumes(tmp_path, algo, settings):
    settings = {"pool": 2, "save_replay": algo == "dqn", **settings}
    first = train(Signal, 200, settings, workers=1, algo=algo, out=tmp_path, env_kwargs={"wage": 1})
    again = asyncrl.run(Signal, resume=tmp_path, steps=first.steps)
    later = asyncrl.run(Signal, resume=tmp_path, steps=400, workers=0)
    assert again.metrics["rating"] == first.metrics["rating"] != 0
    for team, policy in first.policies.items():
        assert same_weights(policy, again.policies[team]) and not same_weights(policy, later.policies[team])
    with pytest.raises(ValueError, match="are caller, runner in the checkpoint, and cannot be caller"):
        asyncrl.run(Signal, resume=tmp_path, players={"runner": "random"}, settings={"pool": 0})


class Steering(Signal):
    def action_space(self, agent):
        return spaces.Box(-2, 2, ()) if agent == "caller_0" else super().action_space(agent)


def test_each_team_has_the_preset_for_its_spaces_and_starts_from_its_own_weights(tmp_path):
    first = train(Steering, env_kwargs={"masked": True}, out=tmp_path)
    assert "caller/action_std" in first.metrics and "runner/action_std" not in first.metrics
    optimizers = [read_run(f"{tmp_path}@{team}", "best")["settings"]["optimizer"] for team in first.policies]
    assert optimizers == ["soap", "adam"]
    options = {"env_kwargs": {"masked": True}, "init": tmp_path, "players": {"caller": "random"}}
    assert torch.equal(
        *(each.policies["runner"].actor[0].weight for each in (first, train(Steering, 1, {"lr": 0}, **options)))
    )


def test_a_fixed_players_steps_change_no_gradient():
    """In Relay no agent affects another, so what the fixed ones do and earn must make no difference at all."""
    runs = [train(Relay, players=dict.fromkeys(["early", "late"], lambda obs, x=x: x)) for x in (0, 1)]
    assert [(run.metrics["early/mean_return"], run.metrics["late/mean_return"]) for run in runs] == [(0, 0), (2, 9)]
    assert same_weights(runs[0].policy, runs[1].policy) and runs[0].policy.encoder.inputs[0].mean[0] == 1
    assert runs[0].steps == runs[0].policy.encoder.inputs[0].count and runs[0].mean_return == runs[1].mean_return


def test_a_random_player_is_uniform_over_the_legal_moves():
    space = spaces.Dict(a=spaces.Discrete(3, start=5), b=spaces.Box(1, 2, (2,)), c=spaces.MultiDiscrete([2, 2]))
    mask = np.tile([1, 0, 1, 0, 1, 1, 1], (1000, 1))
    a, b, c = RandomPlayer(Role(spaces.Discrete(1), space, "info:legal"), 0).move([mask], np.arange(1000), None)
    assert set(a) == {5, 7} and c[:, 0].all() and b.shape == (1000, 2)
    assert [a.mean(), b.mean(), c[:, 1].mean()] == pytest.approx([6, 1.5, 0.5], abs=0.07)


def test_a_runs_fixed_players_are_remembered_or_asked_for(tmp_path):
    train(Nim, 1, {"lstm": 4}, out=tmp_path / "old")
    train(Nim, 1, players={"second": tmp_path / "old"}, out=tmp_path / "named")
    assert train(Nim, 50, resume=tmp_path / "named").settings["players"] == {"second": str(tmp_path / "old")}
    train(Nim, 1, players={"first": lambda obs, mask: mask.argmax()}, out=tmp_path / "lost")
    with pytest.raises(ValueError, match="player for first was made in Python"):
        asyncrl.evaluate(tmp_path / "lost", env=Nim)
    scores = asyncrl.evaluate(tmp_path / "lost", env=Nim, players={"first": perfect}, episodes=3)
    assert (scores["returns"], scores["first/mean_return"]) == ([-1] * 3, 1)
    with pytest.raises(ValueError, match="caller cannot be played by that policy"):
        train(Signal, players={"caller": tmp_path / "old"})
    saved = torch.load(tmp_path / "named" / "latest.pt")
    saved["settings"]["players"] = {"second": "math:floor"}
    torch.save(saved, tmp_path / "edited.pt")
    with pytest.raises(ValueError, match="not imported: math:floor"):
        asyncrl.evaluate(tmp_path / "edited.pt", env=Nim)


def test_an_agent_that_never_moves_is_scored_and_the_newest_weights_are_the_best_in_a_zero_sum_game(tmp_path):
    result = train(Fold, 120, out=tmp_path / "fold")
    assert (result.mean_return, result.episodes) == (0, 120) and "--set pool=8" in result.advice[0]
    scores = asyncrl.evaluate(tmp_path / "fold", env=Fold, episodes=4)
    assert (scores["returns"], scores["player_1/mean_return"], scores["mean_length"]) == ([0] * 4, 3, 0.5)
    for name, env in {"zero-sum": Kuhn, "rivals": partial(Signal, wage=1)}.items():
        steps = train(env, 1200, {"lr": 0}, out=tmp_path / name).steps
        assert read_run(tmp_path / name, "best")["monitor"]["steps"] == steps
    train(Signal, 1800, {"lr": 0, "log_steps": 72}, out=tmp_path / "friends")
    means = [row["mean_return"] for row in read_metrics(tmp_path / "friends/metrics.jsonl") if row["episodes"] >= 100]
    assert read_run(tmp_path / "friends", "best")["best"] == (100, max(means)) and max(means) > means[-1]


class Endless(Relay):
    """The agent "early" plays two steps in every four, so that some agent is always in the game."""

    def step(self, actions):
        self.t = (self.t + 1) % 4
        self.agents = [["early", "whole"], ["early"], ["whole"], ["whole"]][self.t]
        seen = list(dict.fromkeys([*actions, *self.agents]))
        terminations = {agent: agent not in self.agents for agent in seen}
        return self.observe(seen), dict.fromkeys(actions, 1), terminations, dict.fromkeys(seen, False), {}


def test_a_game_that_is_too_long_or_never_ends_is_scored_as_far_as_it_came(tmp_path):
    train(Relay, 1, out=tmp_path)
    scores = asyncrl.evaluate(tmp_path, env=Relay, episodes=1, max_episode_steps=3)
    assert (scores["games"], scores["cut"], scores["mean_length"]) == (1, 1, 5 / 3)  # "late" has not moved yet.
    scores = asyncrl.evaluate(tmp_path, env=Endless, episodes=1, max_episode_steps=9)
    assert (scores["games"], scores["early/mean_return"]) == (1, 2)


def test_a_pool_adds_its_own_values_to_the_preset():
    class Bold(PPO):
        presets: ClassVar = {"vector": {"clip": 0.3, "lam": 0.1}, "vector/pool": {"lam": 0.2}}

    settings = [train(Nim, 1, {"pool": pool}, algo=Bold).settings for pool in (0, 2)]
    assert [(each["clip"], each["lam"]) for each in settings] == [(0.3, 0.1), (0.3, 0.2)]


def test_a_run_with_a_pool_carries_on_when_a_worker_is_killed():
    def kill_once(row, run):
        if not killed:
            killed.append(run.call("pid")[0])
            os.kill(killed[0], signal.SIGKILL)

    class Mortal(Signal):
        pid = staticmethod(os.getpid)

    killed = []
    result = train(partial(Mortal, wage=2), 400, {"pool": 2, "max_restarts": 1}, 2, callback=kill_once)
    assert (result.metrics["restarts"], result.metrics["caller/mean_return"]) == (1, 6) and result.steps >= 400


def test_a_match_takes_each_side_equally(tmp_path, capsys):
    train(f"{GAMES}:Nim", 1, out=tmp_path, env_kwargs={"stones": 1})  # Whoever begins wins.
    assert main(["eval", str(tmp_path), "--against", "random", "--episodes", "9", "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert [scores[key] for key in ("wins", "draws", "losses", "first/win_rate", "second/win_rate")] == [5, 0, 5, 1, 0]
    assert wilson_interval(0.5, 10) == pytest.approx([0.2366, 0.7634], abs=1e-4)
    assert wilson_interval(1.0, 20) == pytest.approx([0.8389, 1], abs=1e-4)
    assert main(["eval", str(tmp_path), "--against", str(tmp_path), "--episodes", "20", "--deterministic"]) == 0
    out = capsys.readouterr().out
    assert out.startswith("10 wins, 0 draws and 10 losses: 50.0% of the points (95% interval 9.5% to 90.5%, from 2 ")
    train(Relay, 1, out=tmp_path / "three")
    with pytest.raises(ValueError, match="a match needs a game of two sides"):
        asyncrl.evaluate(tmp_path / "three", env=Relay, against="random")


@pytest.mark.parametrize(
    ("game", "algo", "independent"), [(Nim, "ppo", 40), (Nim, "pqn", 2), (Kuhn, "pqn", 40), (Relay, "pqn", 2)]
)
def test_a_match_counts_a_game_that_is_played_over_and_over_once(game, algo, independent):
    teams = {"teams": {"ours": ["early", "late"], "theirs": ["whole"]}} if game is Relay else {}
    policy = train(game, 1, teams, algo=algo).policy
    scores = asyncrl.evaluate(policy, env=game, against=policy, episodes=40, workers=0)
    assert (scores["games"], scores["independent_games"]) == (40, independent)
    assert scores["interval"] == wilson_interval(scores["win_rate"], independent)


def test_a_fixed_player_acts_as_it_learnt_to():
    greedy = train(Nim, 1, algo="pqn").policy
    runs = [train(Nim, 600, players={"second": player}) for player in (greedy, lambda obs: greedy.act(obs)[0])]
    assert same_weights(runs[0].policy, runs[1].policy)


def test_the_rating_finds_the_true_lead_and_the_pool_stays_small_and_spread():
    pool, generator = Snapshots(5, [], {}), np.random.default_rng(0)
    pool.count((100, 1 if generator.random() < 0.76 else -1) for _ in range(3000))  # That is a lead of 200.
    assert pool.rating == pytest.approx(300, abs=50) and pool.win_rate == pytest.approx(0.76, abs=0.07)
    for steps in range(1000):
        pool.add(steps, {})
    steps = [each.steps for each in pool.members]
    assert (len(steps), steps[0], steps[-1]) == (5, 0, 999) and max(np.diff(steps)) < 500


def test_the_pool_takes_each_side_and_none_of_its_steps_is_learnt_from(made):
    class Seeing(Eager):
        sees = "slots"

    train(Kuhn, 1, {"pool": 1, "pool_share": 0.5}, algo=Seeing)
    slots = made[0].rollouts[0].slots
    assert torch.stack([slots.game[0], slots.agent[0]], 1).tolist() == [[0, 0], [0, 1], [1, 0], [1, 1], [2, 1], [3, 0]]


@pytest.mark.learns
def test_the_rating_rises_with_strength_and_decides_the_best_checkpoint_and_the_target(tmp_path):
    settings = {"pool": 3, "pool_share": 0.5, "num_envs": 16, "hidden": 32, "lr": 0.01}
    result = train(f"{GAMES}:Nim", 20_000, settings, target_return=200, out=tmp_path)
    assert (
        result.stop_reason == "target_return" and result.metrics["rating"] >= 200 and result.metrics["win_rate"] > 0.6
    )
    assert read_run(tmp_path, "best")["best"] == (100, result.metrics["rating"])
    assert asyncrl.evaluate(tmp_path, against=perfect, episodes=2)["first/win_rate"] == 1
    assert asyncrl.evaluate(tmp_path, against=f"{tmp_path}@step-0", episodes=100, deterministic=False)["win_rate"] > 0.7


def test_two_policies_and_a_pool_that_are_killed_carry_on_with_the_same_snapshots_and_ratings(tmp_path):
    def pool_size():
        return (tmp_path / "latest.pt").exists() and len(snapshots_in(read_run(tmp_path, "latest")["agent"]))

    sets = "pool=9", "pool_share=1", "teams=player_0,player_1", "checkpoint_seconds=0", "log_seconds=0.1", "rollout=4"
    sets += "hidden=8", "epochs=1", "minibatches=1"
    with launched("run", f"{GAMES}:Kuhn", "--workers=0", "--out", tmp_path, *(f"--set={x}" for x in sets)) as process:
        wait_until(lambda: time.sleep(0.2) or pool_size() > 2, 100)
        process.process.kill()
    assert process.returncode == -signal.SIGKILL
    before = read_run(tmp_path, "latest")
    last = asyncrl.run(resume=tmp_path, steps=before["monitor"]["steps"] + 1000)
    old, new = before["agent"], read_run(tmp_path, "latest")["agent"]
    count = len(old["pool"]["steps"])
    assert len(new["pool"]["steps"]) > count and torch.equal(new["pool"]["ratings"][:count], old["pool"]["ratings"])
    frozen = [part for part in old if part.startswith("policy@") and "@step-" in part]
    assert len(frozen) == 2 * count and not torch.equal(*(old[part]["actor.layer0.weight"] for part in frozen[:3:2]))
    assert all(torch.equal(x, new[part][name]) for part in frozen for name, x in old[part].items())
    row = next(row for row in read_metrics(tmp_path / "metrics.jsonl") if row["steps"] > before["monitor"]["steps"])
    assert abs(row["rating"] - old["pool"]["rating"]) < 4 * 64 and not math.isnan(last.metrics["win_rate"])


def test_a_snapshot_plays_as_it_was_whatever_has_been_learnt_since(made):
    class Fickle(Eager):
        """Its policy prefers to pass when the first snapshot is taken, and to bet from its first update on."""

        def __init__(self, config, context):
            super().__init__(config, context)
            self.policy.actor[-1].bias.data = torch.tensor([50.0, 0])

        def learn(self, rollout):
            self.policy.actor[-1].bias.data.copy_(torch.tensor([0, 50.0]))

    result = train(Kuhn, 100, {"pool": 2, "pool_share": 1}, algo=Fickle)
    assert result.policy.act(0, deterministic=True)[0] == 1 and (result.mean_return, result.metrics["win_rate"]) == (
        1,
        1,
    )


@pytest.mark.parametrize("workers", [0, 2])
def test_an_algorithm_sees_each_slots_agent_game_and_state(made, workers):
    class Central(Eager):
        sees = "state"
        needs_next_obs = True

        def act(self, obs, state, slots):
            return *super().act(obs, state)[:2], {"agent": slots.agent, "colour": slots.state[:, 0]}

    train(Signal, 1, workers=workers, algo=Central)
    (caller,), (runner,) = (each.rollouts for each in made)
    assert (made[0].context.placement.agents[2], made[0].context.placement.state_shape) == ("runner_1", (2,))
    assert torch.equal(caller.slots.state[..., 0], caller.obs[0].float()) and sorted(caller.slots.game[0]) == [
        0,
        1,
        2,
        3,
    ]
    assert torch.equal(runner.slots.agent, runner.obs[0][..., 0].long() + 1) and len(runner.obs) == 1
    assert torch.equal(runner.slots.game[:, ::2], caller.slots.game) and torch.equal(
        runner.extras["agent"], runner.slots.agent
    )
    assert torch.equal(runner.extras["colour"][:, ::2], caller.obs[0].float())
    assert runner.slots.state[:, 0, 1].tolist() == [0, 1, 2] * 2
    assert runner.end_slots.state[:, 1].tolist() == [0] * 8 + [3] * 16  # The truncated games' last states follow.
    assert torch.equal(runner.end_slots.agent, runner.ends.obs[0][:, 0].long() + 1)
    assert torch.equal(runner.next_obs[0][:2], runner.obs[0][1:3]) and len(runner.next_obs) == 1
    assert (runner.next_obs[0][..., 1] == 1).all()  # The word is -1 only after a reset.
    with pytest.raises(asyncrl.WorkerError, match=r"asks for its state\(\)"):
        train(Relay, algo=Central)


def test_teams_and_a_pool_run_on_a_gpu():
    settings = {"pool": 2, "optimizer": "adam", "device": "cuda", "lstm": 4, "epochs": 1, "minibatches": 1}
    with FakeGPU().installed() as gpu:
        result = train(Signal, 300, settings)
    assert result.steps >= 300 and gpu.counts["graphs"] >= 4


def test_ranks_share_their_teams_and_their_pool(tmp_path):
    flags = "--ranks=2", "--workers=0", "--steps=600", "--set=pool=2", "--set=num_envs=4", "--set=rollout=6"
    row = as_json("run", f"{GAMES}:Signal", *flags, "--env-arg=wage=2", "--out", tmp_path)
    assert (row["steps"], row["caller/mean_return"], row["win_rate"]) == (648, 6, 0.5)


def test_the_background_evaluator_scores_the_teams_that_learn():
    settings = {"eval_episodes": 2, "players": {"runner": "random"}}
    result = train(partial(Signal, wage=2), 10**9, settings, callback=lambda row: "eval_return" in row)
    assert result.metrics["eval_return"] == 6


def test_kuhn_pokers_exploitability_has_its_known_values():
    equilibrium = [0, 0, 0, 1 / 3, 0, 1, 0, 1 / 3, 1, 0, 1 / 3, 1]
    assert kuhn_exploitability([0.5] * 12) == pytest.approx(11 / 24)
    assert kuhn_exploitability(equilibrium) == pytest.approx(0, abs=1e-12)
