"""A fused twin runs only where it hides nothing of the user's."""

import inspect

import pytest
import torch
from parts import BOX, TWO, algorithm, learn, rollout, weights

from asyncrl.algos import PPO, SAC, Batch, Optimizer, Transitions
from asyncrl.algos.ppo.fused import Surrogate
from asyncrl.algos.sac.critics import Critics
from asyncrl.algos.sac.fused import SoftUpdate
from asyncrl.nets.distributions import Categorical, SquashedGaussian
from asyncrl.nets.policy import Policy

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.fixture
def twin_calls(monkeypatch):
    calls = []
    for twin in (Surrogate, SoftUpdate):
        monkeypatch.setattr(twin, "update", lambda *args, update=twin.update: calls.append(1) or update(*args))
    return calls


def make(kind, native=True, **settings):
    actions = BOX if issubclass(kind, SAC) else TWO
    return algorithm(kind, BOX, actions, native=native, hidden=(4,), epochs=1, minibatches=1, **settings)


def update(made):
    torch.manual_seed(0)
    if isinstance(made, PPO):
        return learn(made, rollout()[0])
    obs, actions, next_obs = torch.randn(3, 8, 3)
    return made.update(Transitions([obs], actions.tanh(), *torch.rand(2, 8), [next_obs], torch.ones(8)))


def methods_called_by(kind):
    """Find the methods that the update in torch runs, be they public, private or inherited."""
    made, called = make(kind, native=False), set()
    for name, method in inspect.getmembers(kind, inspect.isfunction):
        if method.__module__.startswith("asyncrl") and name != "learn":
            setattr(made, name, noting(getattr(made, name), lambda name=name: called.add(name)))
    update(made)
    return sorted(called)


def noting(function, note):
    return lambda *args: note() or function(*args)


@pytest.mark.parametrize("way", ["subclass", "mixin", "instance", "class"])
@pytest.mark.parametrize("kind", [PPO, SAC])
def test_every_method_that_is_replaced_is_called(kind, way, monkeypatch):
    names = methods_called_by(kind)
    assert "policy_loss" in names and any(name.startswith("_") for name in names)
    made = make(kind)
    update(made)  # The twin has run before the change.
    for name in names:
        calls = []
        method = noting(getattr(kind, name), lambda calls=calls: calls.append(1))
        with monkeypatch.context() as patch:
            if way == "instance":
                patch.setitem(vars(made), name, method.__get__(made))
            elif way == "class":
                patch.setattr(kind, name, method)
            elif way == "subclass":
                patch.setattr(made, "__class__", type("Changed", (kind,), {name: method}))
            else:
                patch.setattr(made, "__class__", type("Mixed", (type("Mixin", (), {name: method}), kind), {}))
            update(made)
        assert calls, name


@pytest.mark.parametrize(
    ("kind", "part", "name"),
    [
        (PPO, Categorical, "log_prob_and_entropy"),
        (PPO, Batch, "select"),
        (PPO, Optimizer, "step"),
        (SAC, SquashedGaussian, "sample"),
        (SAC, Policy, "predict"),
        (SAC, Critics, "forward"),
    ],
)
def test_a_patch_of_a_part_is_called(kind, part, name, monkeypatch, twin_calls):
    made, calls = make(kind), []
    monkeypatch.setattr(part, name, noting(getattr(part, name), lambda: calls.append(1)))
    update(made)
    assert calls and not twin_calls


CHANGES = {
    "frozen": lambda made: made.policy.actor[0].requires_grad_(False),
    "gradient hook": lambda made: made.policy.actor[0].weight.register_hook(lambda grad: grad * 0),
    "module hook": lambda made: made.policy.actor.register_forward_hook(lambda module, args, y: y + 1),
    "distribution": lambda made: setattr(made.policy.distribution, "penalty", lambda outputs: outputs.sum(1)),
    "optimizer": lambda made: setattr(made.context.optimizers[0], "step", made.context.optimizers[0].step),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", [PPO, SAC])
def test_a_change_to_a_network_or_an_optimizer_is_left_to_torch(kind, change, twin_calls):
    made = make(kind)
    update(made)
    CHANGES[change](made)
    update(made)
    assert len(twin_calls) == 1


@pytest.mark.parametrize(
    "option", [{"clip_value": 0.2}, {"conventions": "sb3"}, {"normalize_advantages": "minibatch"}], ids=str
)
def test_an_option_that_the_twin_lacks_is_left_to_torch(option, twin_calls):
    update(make(PPO, **option))
    assert not twin_calls


@pytest.mark.parametrize("kind", [PPO, SAC])
def test_a_subclass_that_leaves_the_update_alone_gets_the_twin_and_the_same_weights(kind, twin_calls):
    class Same(kind):
        def learn(self, rollout):
            return super().learn(rollout)

    plain, same = make(kind), make(Same)
    update(plain)
    update(same)
    assert len(twin_calls) == 2 and torch.equal(weights(plain), weights(same))
