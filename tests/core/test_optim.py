import copy
import platform

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import asyncrl.torch
from asyncrl import SharedAdam, SharedArrays, SharedRMSProp, Workers


def rmsprop(weights, grads, lr=7e-4, alpha=0.99, eps=1e-10, bias_correction=True):
    g = 0
    for t, d in enumerate(grads.astype(float), 1):
        g = alpha * g + (1 - alpha) * d**2
        weights = weights - lr * d / np.sqrt((g / (1 - alpha**t) if bias_correction else g) + eps)
    return weights


def draws(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@given(size=st.integers(1, 5000), alpha=st.floats(0, 0.999), eps=st.sampled_from([1e-10, 0.1]), unbias=st.booleans())
def test_rmsprop_equals_the_formula(size, alpha, eps, unbias):
    start, *grads = draws(6, size)
    options = {"lr": 0.01, "alpha": alpha, "eps": eps, "bias_correction": unbias}
    with SharedArrays({"w": start}) as params, SharedRMSProp(params, **options) as optimizer:
        for grad in grads:
            optimizer.step({"w": grad})
        np.testing.assert_allclose(params["w"], rmsprop(start, np.array(grads), **options), atol=1e-5)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_two_processes_in_turn_equal_two_serial_updates(start):
    weights, *grads = draws(3, 4, 5)
    with SharedArrays({"w": weights}) as params, SharedRMSProp(params) as optimizer:
        for grad in grads:
            Workers(lambda rank, opt, grad: opt.step({"w": grad}), args=(optimizer, grad), start=start).join()
        assert optimizer.updates == 2
        np.testing.assert_allclose(params["w"], rmsprop(weights, np.array(grads)), atol=1e-6)


def test_adam_with_clipping_equals_torch():
    ours = torch.nn.Linear(7, 5)
    theirs = copy.deepcopy(ours)
    shared, plain = asyncrl.torch.SharedAdam(ours.parameters(), max_norm=3), torch.optim.Adam(theirs.parameters())
    for optimizer, module in ((shared, ours), (plain, theirs)):
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        for x in torch.from_numpy(draws(20, 7)):
            optimizer.zero_grad()
            module(x).square().sum().backward()
            if optimizer is plain:
                torch.nn.utils.clip_grad_norm_(module.parameters(), 3)
            optimizer.step()
            schedule.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_torch_optimizer_shares_a_workers_step_and_restores_its_state(start):
    def descend(rank, module, optimizer):
        optimizer.zero_grad()
        module.weight.sum().backward()
        optimizer.step()

    module = torch.nn.Linear(3, 1, bias=False)
    before, optimizer = module.weight.detach().clone(), asyncrl.torch.SharedRMSProp(module.parameters(), lr=0.5)
    Workers(descend, args=(module, optimizer), start=start).join()
    optimizer.pull()
    torch.testing.assert_close(module.weight, before - 0.5)
    restored = asyncrl.torch.SharedRMSProp(module.parameters())
    restored.load_state_dict(optimizer.state_dict())
    descend(0, module, restored)
    torch.testing.assert_close(module.weight, before - 1)


@pytest.mark.parametrize("kind", [SharedRMSProp, SharedAdam])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1e30, 1e300])
def test_a_gradient_that_is_not_finite_changes_nothing(kind, bad):
    with SharedArrays({"a": np.ones(9, "f4"), "b": np.ones(99, "f4")}) as params, kind(params) as optimizer:
        with pytest.raises(FloatingPointError, match="'b'"):
            optimizer.step({"a": np.ones(9), "b": np.r_[np.ones(70), bad, np.ones(28)]})
        assert all((array == 1).all() for array in params.values())
        assert not any(array.any() for array in optimizer.state_dict().values())


@pytest.mark.skipif(platform.machine() != "x86_64", reason="denormals are flushed only where they are slow")
@pytest.mark.parametrize("kind", [SharedRMSProp, SharedAdam])
def test_moments_never_turn_denormal_and_the_host_keeps_its_own(kind):
    with SharedArrays({"w": np.ones(3, "f4")}) as params, kind(params) as optimizer:
        optimizer.step({"w": [1e-3, 1e-12, 1e-22]})
        for step in range(9000):
            optimizer.step({"w": np.zeros(3, "f4")})
            if step % 50 == 0:
                moments = np.abs(np.concatenate([x.ravel() for x in optimizer.state_dict().values()]))
                assert ((moments == 0) | (moments >= np.finfo("f4").tiny)).all()
    assert np.float32(1e-30) * np.float32(1e-10) > 0


@pytest.mark.parametrize("size", [1, 64, 100, 16_384, 40_001])
def test_the_norm_counts_every_element(size):
    with SharedArrays({"w": np.zeros(size, "f4")}) as params, SharedRMSProp(params) as optimizer:
        assert optimizer.step({"w": np.full(size, 3, "f4")}) == pytest.approx(3 * size**0.5, rel=1e-12)


def test_rmsprop_keeps_the_weights_finite_when_its_divisor_overflows():
    with SharedArrays({"w": np.ones(9, "f4")}) as params, SharedRMSProp(params) as optimizer:
        optimizer.load_state_dict({"updates": 0, "square/w": np.full(9, 3e38, "f4")})
        optimizer.step({"w": np.ones(9)})
        assert params["w"] == pytest.approx(1)


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="'w' is float64"):
        SharedRMSProp(SharedArrays({"w": np.ones(2)}))
    params = SharedArrays({"w": np.ones(2, "f4")})
    with pytest.raises(ValueError, match="alpha"):
        SharedRMSProp(params, alpha=1)
    with pytest.raises(ValueError, match="lr"):
        SharedRMSProp(params).step({"w": np.ones(2)}, lr=1e39)
    with pytest.raises(ValueError, match=r"gradient of 'w' has shape \(3,\)"):
        SharedRMSProp(params).step({"w": np.ones(3)})


def test_a_deep_copy_of_a_module_and_its_optimizer_learns_apart():
    module = torch.nn.Linear(3, 1, bias=False)
    optimizer = asyncrl.torch.SharedRMSProp(module.parameters(), lr=0.5)
    before = module.weight.detach().clone()
    twin, twins_optimizer = copy.deepcopy((module, optimizer))
    twin.weight.sum().backward()
    twins_optimizer.step()
    optimizer.pull()
    torch.testing.assert_close((module.weight, twin.weight), (before, before - 0.5))


@pytest.mark.parametrize("by", ["load_state_dict", "param_groups"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (asyncrl.torch.SharedAdam, {"lr": 0.1, "betas": (0.5, 0.6), "eps": 0.3, "max_norm": 2}),
        (asyncrl.torch.SharedRMSProp, {"lr": 0.1, "alpha": 0.5, "eps": 0.3, "bias_correction": False, "max_norm": 2}),
    ],
)
def test_options_that_come_later_act_as_if_given_at_the_start(kind, options, by):
    weights = [torch.nn.Parameter(torch.ones(5)) for _ in range(2)]
    given, later = kind(weights[:1], **options), kind(weights[1:])
    if by == "load_state_dict":
        later.load_state_dict(given.state_dict())
    else:
        later.param_groups[0].update(options)
    for grad in draws(4, 5):
        for weight, optimizer in zip(weights, (given, later), strict=True):
            weight.grad = torch.from_numpy(3 * grad)
            optimizer.step()
    assert weights[0].tolist() == weights[1].tolist() != [1] * 5


def test_an_option_that_cannot_be_obeyed_is_refused_by_name():
    weight = torch.nn.Parameter(torch.ones(5))
    weight.grad = torch.ones(5)
    with pytest.raises(ValueError, match="no weight_decay"):
        asyncrl.torch.SharedAdam([{"params": [weight], "weight_decay": 0.1}])
    with pytest.raises(ValueError, match="not saved by a SharedAdam"):
        asyncrl.torch.SharedAdam([weight]).load_state_dict(asyncrl.torch.SharedRMSProp([weight]).state_dict())
    for name, value in {"betas": (0.9, 1), "eps": 0, "maximize": True}.items():
        optimizer = asyncrl.torch.SharedAdam([weight])
        optimizer.param_groups[0][name] = value
        with pytest.raises(ValueError, match=name):
            optimizer.step()
    assert weight.tolist() == [1] * 5
