"""Whatever is done to a module with ordinary torch, the native kernel gives what torch gives."""

import copy
import pickle
import warnings
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from parts import algorithm, rollout
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.checkpoint import checkpoint

from asyncrl.core.spaces import Image
from asyncrl.nets.inference import Inference
from asyncrl.nets.layers import CNN, MLP, Ensemble
from asyncrl.nets.native import _cnet, lay_out, use_kernel
from asyncrl.nets.native.passes import Chain, Members

NETWORKS = {
    "mlp": lambda: MLP([6, 6, 6, 6], "tanh", False, 1.0),
    "mlp with layer norm": lambda: MLP([6, 6, 6, 6], "tanh", True, 1.0),
    "cnn": lambda: CNN(Image(9, 9, 4, True), [(4, 2, 1), (4, 3, 2)], 6, False),
    "ensemble": lambda: Ensemble(2, [6, 6, 6, 6], "tanh", False, 1.0),
}


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def calls(kind, method, function, argument):
    """Tell whether a call of the function goes through that method."""
    with mock.patch.object(kind, method, autospec=True, side_effect=getattr(kind, method)) as spy:
        function(argument)
    return spy.called


def owner(network):
    """Returns the module that has the second layer's weight, and that weight's name."""
    return (network.weights, "1") if isinstance(network, Ensemble) else (network.layer1, "weight")


def inner(network):
    return network.activation if isinstance(network, Ensemble) else network.layer1


def weight(network):
    return getattr(*owner(network))


def subclass(network):
    base = type(inner(network))
    inner(network).__class__ = type("Shifted", (base,), {"forward": lambda self, x: base.forward(self, x) + 1})


def replace_method(network):
    original = inner(network).forward
    inner(network).forward = lambda x: -original(x)


def tie(network):
    if isinstance(network, Ensemble):
        network.weights[1] = network.weights[0]
    elif isinstance(network, MLP):
        network.layer1.weight = network.layer0.weight
    else:
        network.layer1.bias = network.layer0.bias


def replace_layer(network):
    if isinstance(network, Ensemble):
        network.activation = nn.Softplus()
    else:
        network[-1] = nn.Sigmoid() if isinstance(network, CNN) else nn.Linear(6, 3, bias=False)


def transpose(network):
    weight(network).data = weight(network).data.transpose(-1, -2)


def reload(network, assign):
    network.load_state_dict({name: 0.5 * x for name, x in network.state_dict().items()}, assign=assign)


def old_weight_norm(network):
    with warnings.catch_warnings(action="ignore"):
        nn.utils.weight_norm(*owner(network))


CHANGES = {
    "nothing": lambda network: None,
    "parametrize": lambda network: parametrize.register_parametrization(*owner(network), Doubled()),
    "spectral norm": lambda network: nn.utils.spectral_norm(*owner(network)).eval(),
    "weight norm": lambda network: parametrizations.weight_norm(*owner(network)),
    "old weight norm": old_weight_norm,
    "prune": lambda network: prune.ln_structured(*owner(network), 0.5, n=2, dim=0),
    "forward hook": lambda network: inner(network).register_forward_hook(lambda module, args, y: y * 3),
    "pre-hook": lambda network: inner(network).register_forward_pre_hook(lambda module, args: args[0] - 1),
    "backward hook": lambda network: inner(network).register_full_backward_hook(lambda m, dx, dy: (2 * dx[0],)),
    "tensor hook": lambda network: weight(network).register_hook(lambda grad: 5 * grad),
    "subclass": subclass,
    "replace a method": replace_method,
    "tie": tie,
    "replace a layer": replace_layer,
    "replace a weight": lambda network: setattr(*owner(network), nn.Parameter(weight(network).detach() + 1)),
    "replace its data": lambda network: setattr(weight(network), "data", weight(network).data * 2),
    "transpose": transpose,
    "freeze": lambda network: weight(network).requires_grad_(False),
    "reload": lambda network: reload(network, assign=False),
    "reload by assignment": lambda network: reload(network, assign=True),
    "share memory": lambda network: weight(network).data.share_memory_().mul_(2),
    "double": lambda network: network.double(),
}
# Torch itself runs these hooks only on a module that is called, which a list of parameters never is.
NOT_FOR_ENSEMBLES = ("spectral norm", "old weight norm", "prune")


def gradients(y, network, x, **options):
    inputs = [x, *(param for param in network.parameters() if param.requires_grad)]
    return torch.autograd.grad(y.square().sum(), inputs, materialize_grads=True, **options)


def plain(network, x, around=nullcontext):
    with around():
        y = network(x)
    return y, gradients(y, network, x)


def without_gradients(network, x):
    with torch.inference_mode():
        return network(x.detach())


def gradient_penalty(network, x):
    return gradients(gradients(network(x), network, x, create_graph=True)[0], network, x)


def twice(network, x):
    y = network(x)
    return gradients(y, network, x, retain_graph=True), gradients(y + network(2 * x), network, x)


def functional(network, x):
    params = {name: 0.5 * param.detach() for name, param in network.named_parameters()}
    return torch.func.grad(lambda params: torch.func.functional_call(network, params, x).square().sum())(params)


def forward_mode(network, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(network(forward_ad.make_dual(x, torch.ones_like(x)))))


def global_hook():
    return nn.modules.module.register_module_forward_hook(lambda module, args, y: y + 0.1)


USES = {
    "plain": plain,
    "without gradients": without_gradients,
    "gradient penalty": gradient_penalty,
    "twice": twice,
    "autocast": lambda network, x: plain(network, x, lambda: torch.autocast("cpu")),
    "global hook": lambda network, x: plain(network, x, global_hook),
    "checkpointed": lambda network, x: gradients(checkpoint(network, x, use_reentrant=False), network, x),
    "jacobian": lambda network, x: torch.autograd.functional.jacobian(network, x[:2], vectorize=True),
    "no rows": lambda network, x: network(x[:0]),
    "torch.func.grad": functional,
    "torch.func.vmap": lambda network, x: torch.func.vmap(network)(x[None]),
    "forward mode": forward_mode,
}
# Torch refuses a module's backward hook under these.
NOT_WITH_BACKWARD_HOOKS = ("torch.func.grad", "torch.func.vmap", "forward mode")


def outcome(kind, change, use, native, warm, seed):
    torch.manual_seed(seed)
    network = NETWORKS[kind]()
    lay_out(network, for_kernel=True)
    use_kernel(network, native)
    x = torch.randn(5, *network.input_shape, requires_grad=True)
    if warm:  # The kernel has then planned its steps before the change.
        assert calls(Members if kind == "ensemble" else Chain, "forward", network, x) == native
    CHANGES[change](network)
    return USES[use](network, x.to(weight(network).dtype))


@pytest.mark.parametrize("change", CHANGES)
@settings(max_examples=20)
@given(st.sampled_from([*NETWORKS]), st.sampled_from([*USES]), st.booleans(), st.integers(0, 99))
def test_outputs_and_gradients_are_torchs(change, kind, use, warm, seed):
    if kind == "ensemble" and change in NOT_FOR_ENSEMBLES:
        kind = "mlp"
    if change == "backward hook" and use in NOT_WITH_BACKWARD_HOOKS:
        use = "plain"
    ours, theirs = (outcome(kind, change, use, native, warm, seed) for native in (True, False))
    torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("kind", NETWORKS)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda network: pickle.loads(pickle.dumps(network))])
@torch.no_grad()
def test_a_copy_has_weights_of_its_own(kind, duplicate):
    network = NETWORKS[kind]()
    use_kernel(network, True)
    x = torch.randn(5, *network.input_shape)
    before, twin = network(x), duplicate(network)
    weight(network).neg_()  # A layer norm would undo a mere scaling.
    assert torch.equal(twin(x), before) and not torch.allclose(network(x), before)
    assert calls(Members if kind == "ensemble" else Chain, "forward", twin, x)


def test_an_input_that_is_changed_before_the_backward_pass_is_an_error_as_in_torch():
    network, x = NETWORKS["mlp"](), torch.randn(5, 6)
    use_kernel(network, True)
    y = network(x)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "convert",
    [
        torch.jit.trace,
        lambda network, x: torch.jit.script(network),
        lambda net, x: torch.export.export(net, (x,)).module(),
    ],
)
def test_a_traced_network_is_no_constant(convert):
    network, (x, other) = NETWORKS["mlp"](), torch.randn(2, 5, 6)
    use_kernel(network, True)
    torch.testing.assert_close(convert(network, x)(other), network(other))


@pytest.mark.parametrize("change", [change for change in CHANGES if change != "double"])
@pytest.mark.parametrize("name", ["a3c", "dqn"])
@torch.no_grad()
def test_a_policys_whole_pass_follows_any_change(name, change):
    outputs, obs = [], [torch.randn(5, 6)]
    for native in (True, False):
        policy = algorithm(name, spaces.Box(-9, 9, (6,)), spaces.Discrete(3), hidden=(6, 6), native=native).policy
        assert calls(Inference, "__call__", policy.predict, obs) == native
        CHANGES[change](policy.actor)
        outputs.append(policy.predict(obs)[0])
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)


def test_hooks_on_a_policys_own_parts_are_called():
    policy, called = algorithm("ppo", native=True).policy, []
    for part in (policy.encoder, policy.encoder.inputs[0], policy.actor):
        part.register_forward_hook(lambda module, args, y: called.append(module))
    with torch.no_grad():
        policy.predict([torch.zeros(2, 3)])
    assert called == [policy.encoder.inputs[0], policy.encoder, policy.actor]


@pytest.mark.parametrize("native", [False, True])
def test_one_setting_turns_the_kernel_off(native, monkeypatch):
    called, names = set(), {"forward", "backward", "standardise"}
    originals = {name: getattr(_cnet, name) for name in names}
    for name in names:
        monkeypatch.setattr(_cnet, name, lambda *args, name=name: called.add(name) or originals[name](*args))
    made = algorithm("a3c", native=native)
    made.learn(rollout()[0])
    with torch.no_grad():
        made.act([torch.zeros(2, 3)], None)
    assert called == (names if native else set())
