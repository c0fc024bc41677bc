"""Ordinary torch means in an algorithm, or in a model, what it means anywhere, or is refused by name."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from parts import algorithm, weights
from torch import nn
from torch.nn.utils import prune
from toys import Counter

import asyncrl
from asyncrl.algos import A3C, DQN, PPO

pytestmark = pytest.mark.filterwarnings("ignore:the setting", "ignore::RuntimeWarning")
SMALL = {"num_envs": 4, "rollout": 8, "hidden": 8, "epochs": 1, "minibatches": 1, "replay_start": 40, "batch_size": 16}


def train(algo, env=Counter, steps=128, workers=0, settings=(), **options):
    return asyncrl.run(env, algo=algo, steps=steps, workers=workers, seed=1, settings=SMALL | dict(settings), **options)


def reload(policy):
    policy.load_state_dict({name: 0.5 * x for name, x in policy.state_dict().items()}, assign=True)


def replace_layer(policy):
    layer = nn.Linear(64, 64)
    nn.init.constant_(layer.weight, 0.01)
    nn.init.zeros_(layer.bias)
    policy.actor.layer1 = layer


@pytest.mark.parametrize(
    "change",
    [
        nn.Module.zero_grad,
        lambda policy: policy.actor.layer0.requires_grad_(False),
        lambda policy: setattr(policy.actor.layer0.weight, "data", policy.actor.layer0.weight.data * 2),
        lambda policy: prune.ln_structured(policy.actor.layer0, "weight", 0.5, n=2, dim=0),
        reload,
        replace_layer,
    ],
)
def test_the_optimizer_follows_what_is_done_to_its_parameters(change):
    made = algorithm("a3c", optimizer="adam", lr=0.01, eps=1e-4, max_norm=1e9, native=True)
    twin, obs = copy.deepcopy(made.policy), [torch.randn(9, 3)]
    adam = torch.optim.Adam(twin.parameters(), lr=0.01, eps=1e-4)
    for count in range(4):
        if count == 2:
            before = list(twin.parameters())
            change(made.policy), change(twin)
            gone = [old for old in before if old not in set(twin.parameters())]
            for old, new in zip(gone, (new for new in twin.parameters() if new not in set(before)), strict=True):
                adam.state[new] = adam.state[old]  # A parameter that replaces another takes over its moments.
            adam.param_groups[0]["params"] = list(twin.parameters())
        made.optimizer.step(made.policy.predict(obs)[0].square().mean())
        adam.zero_grad()
        twin.predict(obs)[0].square().mean().backward()
        adam.step()
    torch.testing.assert_close(weights(made.policy), weights(twin), atol=1e-5, rtol=0)


@pytest.mark.parametrize("change", ["unfreeze", "resize"])
def test_a_parameter_that_the_optimizer_has_no_room_for_is_named(change):
    made = algorithm("a3c", model=lambda space: nn.Linear(3, 3).requires_grad_(False))
    if change == "unfreeze":
        made.policy.requires_grad_()
    else:
        made.policy.actor.layer2 = nn.Linear(64, 5)
    with pytest.raises(ValueError, match="parameters have changed since the algorithm was built"):
        made.optimizer.step(made.policy.predict([torch.randn(9, 3)])[0].sum())


@pytest.mark.parametrize("workers", [0, 1])
def test_a_write_to_the_weights_reaches_hogwilds_shared_ones(workers):
    class Clipped(A3C):
        def learn(self, rollout):
            self.policy.actor.layer0.weight.data.clamp_(-0.01, 0.01)
            return super().learn(rollout)

    assert train(Clipped, workers=workers, settings={"lr": 0}).policy.actor.layer0.weight.abs().max() == 0.01


@pytest.mark.parametrize("algo", ["ppo", "a3c"])
def test_each_policy_that_a_run_hands_out_is_a_copy_of_its_own(algo):
    kept = []
    result = train(algo, settings={"log_steps": 32}, callback=lambda row, run: kept.append(run.policy))
    found = [tuple(weights(policy).tolist()) for policy in kept]
    assert len(set(found)) >= 3 and found[-1] == tuple(weights(result.policy).tolist())
    assert result.policy is not kept[-1]


def test_a_copy_that_is_made_while_learning_stays_as_it_was():
    class Anchored(PPO):
        def learn(self, rollout):
            copies.append(copy.deepcopy(self.policy))
            with torch.no_grad():
                outputs.append([each.predict([torch.ones(1, 2)])[0] for each in (copies[0], self.policy)])
            yield from super().learn(rollout)

    copies, outputs = [], []
    train(Anchored)
    assert torch.equal(outputs[0][0], outputs[-1][0]) and not torch.equal(*outputs[-1])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("algo", ["ppo", "dqn", "nstep-q"])
@pytest.mark.parametrize(
    "convert", [torch.jit.script, nn.utils.weight_norm, partial(prune.l1_unstructured, name="weight", amount=0.5)]
)
def test_a_model_that_deepcopy_cannot_take_as_it_is_trains_and_loads(tmp_path, algo, convert):
    def model(space):
        return convert(nn.Linear(2, 4))

    still, trained = (train(algo, model=model, settings={"lr": lr}, out=tmp_path / str(lr)) for lr in (0, 0.01))
    assert not torch.equal(weights(still.policy.encoder), weights(trained.policy.encoder))
    loaded = asyncrl.load(tmp_path / "0.01", checkpoint="latest", model=model)
    assert loaded.value(np.ones(2)) == trained.policy.value(np.ones(2))


def test_a_target_whose_source_has_other_parameters_says_so():
    class Late(DQN):
        def __init__(self, config, context):
            super().__init__(config, context)
            prune.identity(self.policy.actor.layer0, "weight")

    with pytest.raises(ValueError, match=r"layer0\.weight.* make the target after"):
        train(Late, settings={"target_steps": 1})


def test_a_policy_that_changes_its_form_in_mid_run_is_refused_and_spoils_no_checkpoint(tmp_path):
    class Pruning(A3C):
        def learn(self, rollout):
            if self.context.steps == 64:
                prune.identity(self.policy.actor.layer0, "weight")
            return super().learn(rollout)

    with pytest.raises(ValueError, match=r"actor\.layer0\.weight .* in the constructor"):
        train(Pruning, out=tmp_path)
    assert asyncrl.load(tmp_path, checkpoint="latest", algo=Pruning).act(np.ones(2))[0] in range(3)


@pytest.mark.parametrize("algo", ["ppo", "a3c", "dqn"])
def test_what_a_model_has_put_in_evaluation_mode_stays_there(algo):
    def model(space):
        return nn.Sequential(nn.BatchNorm1d(2).eval(), nn.Linear(2, 2), nn.BatchNorm1d(2))

    frozen, _, learning = train(algo, model=model).policy.encoder.model
    assert frozen.num_batches_tracked == 0 and frozen.running_var.tolist() == [1, 1]
    assert 0 < learning.num_batches_tracked < 60  # It has seen the updates' batches, and none of the actor's.


def test_an_algorithm_can_freeze_its_model_later():
    class Freezing(A3C):
        def learn(self, rollout):
            self.policy.encoder.model.train(self.context.steps <= 64)
            return super().learn(rollout)

    assert train(Freezing, model=lambda space: nn.BatchNorm1d(2)).policy.encoder.model.num_batches_tracked == 2


@pytest.mark.parametrize("rows", [1, 2, 8])
def test_a_state_for_another_number_of_envs_is_refused(rows):
    policy = algorithm("ppo", lstm=4).policy
    obs, state = torch.randn(4, 3), torch.zeros(rows, policy.state_size)
    calls = policy.act, policy.value, policy, lambda obs, state: policy.features([obs], state, torch.ones(1, 4) > 0)
    for call in calls:
        with pytest.raises(ValueError, match=rf"state has shape \({rows}, 8\), and 4 envs need \(4, 8\)"):
            call(obs, state)


class Remembering(nn.Linear):
    """Counts its learning passes in Python, and keeps that count as extra state."""

    def __init__(self, space=None, passes=0):
        super().__init__(2, 2)
        self.passes = passes

    def forward(self, x):
        self.passes += torch.is_grad_enabled()
        return super().forward(x)

    def get_extra_state(self):
        return {"passes": self.passes}

    def set_extra_state(self, state):
        self.passes = state["passes"]


class OwnAdam(asyncrl.Algorithm):
    def __init__(self, config, context):
        super().__init__(config, context)
        self.policy = context.policy()
        self.adams = {"policy": torch.optim.Adam(self.policy.parameters())}
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.adams["policy"], 0.5)

    def learn(self, rollout):
        adam = self.adams["policy"]
        adam.zero_grad()
        self.policy.values(rollout.features(self.policy)).square().mean().backward()
        adam.step()
        self.schedule.step()
        return {
            "adam_steps": float(adam.state[self.policy.critic.layer0.bias]["step"]),
            "rate": adam.param_groups[0]["lr"],
        }


def test_torchs_own_optimizers_schedules_and_extra_state_are_resumed(tmp_path):
    first = train(OwnAdam, model=Remembering, out=tmp_path)
    assert first.policy.encoder.model.passes == 4
    second = train(OwnAdam, steps=192, model=Remembering, resume=tmp_path)
    assert (second.metrics["adam_steps"], second.metrics["rate"]) == (6, 1e-3 / 2**6)
    assert asyncrl.load(tmp_path, checkpoint="latest", model=Remembering, algo=OwnAdam).encoder.model.passes == 6


def test_state_that_a_checkpoint_cannot_hold_is_named_before_training():
    with pytest.raises(ValueError, match=r"policy\.encoder\.model\._extra_state .* tensors and Python's plain values"):
        train("ppo", model=partial(Remembering, passes=np.zeros(1)), callback=pytest.fail)


def test_hogwild_saves_a_workers_own_torch_optimizer_for_a_resume(tmp_path):
    wild = type("Wild", (OwnAdam,), {"hogwild": True})
    first = train(wild, workers=1, out=tmp_path)
    second = train(wild, workers=1, resume=tmp_path, steps=2 * first.steps)
    assert second.metrics["adam_steps"] == 2 * first.metrics["adam_steps"] > 0


def test_torchs_utilities_take_the_weights_in_a_constructor_and_after_a_run(tmp_path):
    class Pruned(PPO):
        def __init__(self, config, context):
            super().__init__(config, context)
            prune.l1_unstructured(self.policy.actor.layer0, "weight", 0.5)

    for policy in (train(Pruned, out=tmp_path).policy, asyncrl.load(tmp_path, algo=Pruned)):
        policy.act(np.ones(2))
        assert (policy.actor.layer0.weight == 0).sum() == 8
        assert torch.equal(nn.utils.parameters_to_vector(policy.parameters()), weights(policy))
