"""Resolving a run's settings, which takes no run."""

from dataclasses import make_dataclass
from typing import ClassVar

import numpy as np
import pytest
from gymnasium import spaces

from asyncrl.algos import A3C, DQN, PPO, SAC
from asyncrl.sampler.layout import describe
from asyncrl.settings.resolve import Facts, resolve, unused_settings
from asyncrl.settings.schema import SHARED

VECTOR, TWO = spaces.Box(-1, 1, (3,)), spaces.Discrete(2)


def facts(observations=VECTOR, actions=TWO, **more):
    return Facts((describe(observations), describe(actions)), **more)


def values(algorithm, given=(), facts=facts(), **checkpoints):  # noqa: B008
    return resolve(algorithm, dict(given), facts, **checkpoints).values


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


@pytest.mark.parametrize(
    ("algorithm", "given", "known", "preset"),
    [
        (PPO, {}, facts(), "vector"),
        (PPO, {}, facts(actions=spaces.Tuple([TWO, VECTOR])), "continuous"),
        (PPO, {}, facts(image(10, 10, 4), VECTOR), "grid"),
        (PPO, {}, facts(spaces.Dict(a=image(10, 10, 4), b=image(3, 16, 16))), "image"),
        (PPO, {}, Facts(atari=True), "atari"),
        (PPO, {}, Facts(atari=True, gpu=True), "atari-large"),
        (PPO, {"device": "cpu"}, Facts(atari=True, gpu=True), "atari"),
        (A3C, {}, Facts(atari=True, gpu=True), "atari"),
        (PPO, {"preset": "paper"}, facts(), "paper"),
    ],
)
def test_the_spaces_choose_the_preset(algorithm, given, known, preset):
    assert values(algorithm, given, known)["preset"] == preset


def test_the_users_values_go_over_a_subclasss_and_those_over_the_base_classs():
    class Mine(PPO):
        presets: ClassVar = {"all": {"rollout": 7, "epochs": 9}, "vector": {"epochs": 3, "lam": 0.5}}

    given = {"lam": 0.6}
    found = values(Mine, given)
    assert [found[key] for key in ("clip", "optimizer", "rollout", "epochs", "lam")] == [0.2, "adam", 7, 3, 0.6]
    assert found == values(Mine, given) and given == {"lam": 0.6}


@pytest.mark.parametrize("preset", ["all", "vector"])
@pytest.mark.parametrize("pair", [{"workers": 0}, {"seed": 7}, {"mask": "info:legal"}, {"max_restarts": 2}])
def test_a_preset_may_give_any_setting(preset, pair):
    algorithm = type("Mine", (PPO,), {"presets": {preset: pair}})
    assert values(algorithm, facts=facts(cores=8, random_seed=99)).items() >= pair.items()


@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_the_cores_decide_nothing_but_a_trainers_workers(algorithm):
    few, many = (values(algorithm, facts=facts(cores=cores)) for cores in (1, 64))
    assert (few["workers"], many["workers"]) == (1, many["num_envs"])
    assert few | {"workers": many["workers"]} == many
    assert values(algorithm, facts=facts(cores=4))["workers"] == 3


def test_hogwilds_learning_rate_falls_with_its_workers_unless_it_is_given():
    rates = [values(A3C, given, facts(cores=8))["lr"] for given in ({"workers": 2}, {}, {"lr": 0.004})]
    assert rates == pytest.approx([0.004, 0.002, 0.004])


def test_values_that_follow_from_others():
    assert [values(PPO, {"optimizer": name})["eps"] for name in ("rmsprop", "adam", "soap")] == [1e-10, 1e-6, 3e-5]
    known = facts(), facts(image(3, 16, 16)), facts(own_model=True), facts(spaces.Dict(a=image(3, 16, 16), b=TWO))
    assert [values(PPO, facts=each)["hidden"] for each in known] == [(64, 64), (), (), (64, 64)]
    assert values(PPO, facts=facts(tasks=3))["num_envs"] == 33
    assert values(PPO, facts=facts(random_seed=5))["seed"] == 5


def test_a_resumed_run_keeps_its_values_and_a_newer_key_takes_no_preset():
    saved = values(PPO, {"lr": 0.5}, facts(random_seed=1))
    older = {key: value for key, value in saved.items() if key != "action_floor"}
    again = values(PPO, {"epochs": 1}, facts(cores=64, random_seed=2), resumed=older)
    assert again == saved | {"epochs": 1, "action_floor": 0}


@pytest.mark.parametrize("pair", [{"hidden": (9,)}, {"dueling": False}, {"normalize_obs": False}, {"mask": "obs:x"}])
def test_what_the_weights_depend_on_comes_with_them(pair):
    saved = values(DQN, pair | {"lr": 0.5})
    started = values(DQN, initial=saved)
    assert started.items() >= pair.items() and started["lr"] != 0.5
    for kind in ("resumed", "initial"):
        with pytest.raises(ValueError, match=f"{next(iter(pair))} is .* in the checkpoint"):
            values(DQN, pair, **{kind: values(DQN)})


def test_networks_that_are_older_than_a_setting_go_on_seeing_the_same_inputs():
    def started(algo, initial):
        found = values(SAC, {"algo": algo, "preset": "continuous"}, initial=initial)
        return found["action_scale"], found["obs_limit"], found["value_bins"]

    saved = values(SAC, {"algo": "sac", "preset": "continuous", "value_bins": 32})
    assert (saved.pop("action_scale"), saved.pop("obs_limit"), saved.pop("value_bins")) == (3, 3, 32)
    assert started("sac", saved) == started("mine.py:Subclass", saved) == (1, 10, 0)
    assert started("sac", {name: x for name, x in saved.items() if name in SHARED} | {"algo": "td3"}) == (3, 10, 0)


@pytest.mark.parametrize(
    ("obs", "width"), [(spaces.Box(-1, 1, (7,)), 64), (spaces.Box(-1, 1, (8,)), 128), (spaces.Discrete(500), 128)]
)
def test_sac_takes_a_narrow_network_for_a_few_real_numbers(obs, width):
    known = Facts((describe(obs), describe(spaces.Box(-1, 1, (1,)))))
    assert resolve(SAC, {}, known).values["hidden"] == (width, width)


@pytest.mark.parametrize(("key", "default"), [("pool", 2), ("learners", 3), ("wandb", False), ("mask", 0.5)])
def test_a_key_of_the_users_that_cannot_mean_the_shared_setting_is_refused(key, default):
    config = make_dataclass("Config", [(key, type(default), default)], frozen=True)
    with pytest.raises(ValueError, match=f"Mine.Config has a key {key}, .* Rename yours"):
        values(type("Mine", (PPO,), {"Config": config}))


def test_only_a_new_run_may_change_the_optimizer():
    assert values(PPO, {"optimizer": "soap"}, initial=values(PPO))["optimizer"] == "soap"
    with pytest.raises(ValueError, match="optimizer is 'adam' in the checkpoint"):
        values(PPO, {"optimizer": "soap"}, resumed=values(PPO))


@pytest.mark.parametrize(
    ("algorithm", "given", "known", "message"),
    [
        (A3C, {"device": "cuda"}, facts(), "CPUs only"),
        (A3C, {}, facts(ranks=2), "runs as one rank"),
        (type("Plain", (SAC,), {"recurrent": False}), {"lstm": 4}, facts(), "lstm needs"),
        (PPO, {"num_envs": 2}, facts(tasks=3), "too few for 3 tasks"),
    ],
)
def test_settings_that_conflict_are_refused(algorithm, given, known, message):
    with pytest.raises(ValueError, match=message):
        values(algorithm, given, known)


def test_a_guess_at_an_images_channels_is_a_warning():
    (warning,) = resolve(PPO, {}, facts(image(9, 10, 12))).warnings
    assert "(9, 10, 12) does not tell" in warning
    assert not resolve(PPO, {"channels": "last"}, facts(image(9, 10, 12))).warnings


def test_a_setting_is_unused_without_the_part_that_reads_it():
    settings = values(DQN, {"epochs": 2})
    with_replay, without = (
        unused_settings(DQN, settings, parts)
        for parts in (["replay", "trainer", "no learners"], ["trainer", "optimizer"])
    )
    assert {"epochs", "frame_size", "convs", "lr"} <= set(with_replay) and not {"n_step", "threads"} & set(with_replay)
    assert "no replay memory" in without["n_step"]
