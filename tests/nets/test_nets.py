"""The networks' parts, and the native kernel against torch."""

import copy
import math
import threading

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from parts import algorithm

from asyncrl.core.spaces import Image, image_of
from asyncrl.nets.actions import ActionDecoder, distribution_for
from asyncrl.nets.distributions import ILLEGAL, EpsilonGreedy
from asyncrl.nets.inference import plan_inference
from asyncrl.nets.layers import CNN, MLP, Ensemble
from asyncrl.nets.native import _cnet, use_kernel
from asyncrl.nets.normalizers import ObsNormalizer, RewardNormalizer
from asyncrl.sampler.layout import describe

CONVS = (16, 6, 3), (32, 4, 2)


def native(module):
    use_kernel(twin := copy.deepcopy(module), True)
    return twin


def assert_same_both_ways(module, x, lanes):
    for param in module.parameters():
        param.data += 0.02 * torch.randn_like(param)
    twin, results = native(module), []
    weights = torch.randn_like(module(x))
    _cnet.limit_lanes(lanes)
    try:
        for each in (twin, module):
            y = each(x)
            results.append([y, *torch.autograd.grad((y * weights).sum(), [x, *each.parameters()])])
        with torch.no_grad():
            assert torch.equal(twin(x), results[0][0])
        assert [y.grad_fn.name() == "PassBackward" for y, *_ in results] == [True, False]
        assert not any(isinstance(step, torch.nn.LayerNorm) for step in twin.kernel.steps_for(twin))
    finally:
        _cnet.limit_lanes(16)
    for ours, theirs in zip(*results, strict=True):
        assert ours.shape == theirs.shape
        assert (ours - theirs).norm() <= 2e-3 * theirs.norm() + 1e-5  # a ReLU on its corner may go either way


each_build = pytest.mark.parametrize("lanes", [4, 8, 16])
widths, rows = st.sampled_from([2, 5, 8, 16, 27, 48, 70, 300]), st.sampled_from([1, 7, 50, 400])


@each_build
@given(
    sizes=st.lists(widths, min_size=2, max_size=4),
    activation=st.sampled_from(["relu", "tanh"]),
    is_ensemble=st.booleans(),
    layer_norm=st.booleans(),
    rows=rows,
)
def test_native_dense_layers_equal_torchs_forward_and_backward(lanes, sizes, activation, is_ensemble, layer_norm, rows):
    torch.manual_seed(0)
    options = sizes, activation, layer_norm and 2 not in sizes, 1.0
    module = Ensemble(2, *options) if is_ensemble else MLP(*options)
    assert_same_both_ways(module, torch.randn(rows, sizes[0], requires_grad=True), lanes)


@each_build
@given(
    image=st.sampled_from([(9, 13, 3), (20, 20, 1), (24, 24, 4)]),
    convs=st.lists(st.tuples(st.sampled_from([5, 8, 16, 32]), st.integers(2, 5), st.integers(1, 3)), max_size=3),
    first=st.booleans(),
    layer_norm=st.booleans(),
    rows=st.sampled_from([1, 7]),
)
def test_native_convolutions_equal_torchs_forward_and_backward(lanes, image, convs, first, layer_norm, rows):
    torch.manual_seed(0)
    cnn = CNN(Image(*image, first), convs, 19, layer_norm)
    assert_same_both_ways(cnn, torch.randn(rows, *cnn.input_shape, requires_grad=True), lanes)


@pytest.mark.parametrize("space", [spaces.Box(0, 255, (2, 20, 20), np.uint8), spaces.Box(0, 9, (5,))])
def test_the_native_policy_follows_the_live_weights(space):
    made = algorithm("a3c", space, normalize_obs=True)
    plain = copy.deepcopy(made.policy)
    use_kernel(made, True)
    obs = [torch.tensor(np.stack([space.sample() for _ in range(5)]))]
    made.optimizer.weights.mul_(0.5)
    made.policy.encoder.inputs[0].scale.mul_(0.1)
    plain.load_state_dict(made.policy.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(made.policy.predict(obs)[0], plain.predict(obs)[0], atol=1e-4, rtol=1e-4)
    assert plan_inference(made.policy)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        made.policy.actor(torch.zeros(2, 3))


def test_threads_share_a_batch_repeatably_and_none_is_left(monkeypatch):
    def gradients(module, threads):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        y = module(x)
        return [y, *torch.autograd.grad(y.square().sum(), [x, *module.parameters()])]

    def start(thread, original=threading.Thread.start):
        started.append(thread)
        original(thread)

    started = []
    monkeypatch.setattr(threading.Thread, "start", start)
    torch.manual_seed(0)
    cnn, x = CNN(Image(40, 40, 4, True), CONVS, 128, False), torch.randn(301, 4, 40, 40, requires_grad=True)
    twin = native(cnn)
    shared = gradients(twin, 3)
    for ours, theirs in zip(shared, gradients(cnn, 1), strict=True):
        assert (ours - theirs).norm() <= 1e-3 * theirs.norm()
    torch.testing.assert_close(gradients(twin, 3), shared, rtol=0, atol=0)
    assert started
    assert not any(thread.is_alive() for thread in started)


@pytest.mark.parametrize("image", [(20, 20, 1), (40, 40, 4), (9, 31, 2), (84, 84, 4)])
def test_every_pixel_reaches_the_output(image):
    torch.manual_seed(0)
    x = torch.randn(16, *image, requires_grad=True)
    CNN(Image(*image, False), CONVS, 32, False)(x).sum().backward()
    assert x.grad.abs().sum(0).all()


@pytest.mark.parametrize(
    ("shape", "channels", "expected"),
    [
        ((8, 8, 111), "auto", (8, 8, 111, False)),
        ((111, 8, 8), "auto", (8, 8, 111, True)),
        ((210, 160, 3), "auto", (210, 160, 3, False)),
        ((3, 64, 48), "auto", (64, 48, 3, True)),
        ((8, 8, 111), "first", (8, 111, 8, True)),
        ((9, 10, 30), "last", (9, 10, 30, False)),
        ((7, 7, 3), "auto", None),
        ((4, 32, 24, 3), "auto", (32, 24, 12, False, 4)),
        ((4, 32, 32, 1), "auto", (32, 32, 4, False, 4)),
        ((16, 3, 32, 24), "auto", (32, 24, 48, True)),
        ((32, 24, 3, 4), "auto", (32, 24, 12, False)),
        ((2, 8, 8, 111), "auto", (8, 8, 222, False, 2)),
        ((4, 7, 7, 3), "auto", None),
        ((84, 84), "last", (84, 84, 1, True)),
        ((50, 8), "auto", None),
    ],
)
def test_the_channel_axis(shape, channels, expected):
    assert image_of(describe(spaces.Box(0, 1, shape)).leaves[0], channels) == (expected and Image(*expected))


@pytest.mark.parametrize(
    ("space", "is_image"),
    [
        (spaces.Box(0, 255, (16, 16), np.int64), True),
        (spaces.Box(0, 1, (20, 20), bool), True),
        (spaces.Box(-np.inf, np.inf, (64, 64)), True),
        (spaces.Box(-np.inf, np.inf, (30, 20)), False),
        (spaces.Box(0, np.tile(np.arange(1, 41, dtype="f"), (40, 1))), False),
    ],
)
def test_a_grey_picture_is_told_from_a_table(space, is_image):
    assert bool(image_of(describe(space).leaves[0], "auto")) == is_image


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize(("order", "plain_order"), [((0, 1, 2, 3), (1, 2, 0, 3)), ((0, 3, 1, 2), (0, 3, 1, 2))])
@torch.no_grad()
def test_a_stack_of_colour_frames_is_one_image_with_all_of_their_channels(fast, order, plain_order):
    frames = np.random.default_rng(0).integers(256, size=(2, 16, 20, 3), dtype=np.uint8)
    plain = frames.transpose(plain_order)
    plain = plain.reshape(16, 20, 6) if order[1] == 1 else plain.reshape(6, 16, 20)
    outputs = [
        algorithm("ppo", spaces.Box(0, 255, x.shape, np.uint8), native=fast).policy.predict([torch.tensor(x[None])])[0]
        for x in (frames.transpose(order), plain)
    ]
    torch.testing.assert_close(*outputs)


def test_categorical_samples_follow_their_probabilities_and_the_mask():
    torch.manual_seed(0)
    space = describe(spaces.MultiDiscrete([3, 2], start=[5, 0]))
    distribution = distribution_for(space, "actor-critic", 1.0)
    logits = torch.tensor([0, ILLEGAL, math.log(3), 0, 0]).repeat(40_000, 1)
    raw, log_probs = distribution.sample(logits)
    assert raw[:, 0].bincount() / len(raw) == pytest.approx([0.25, 0, 0.75], abs=0.01)
    assert log_probs.exp() == pytest.approx(torch.where(raw[:, 0] > 0, 0.375, 0.125), rel=1e-5)
    assert set(ActionDecoder(space)(raw)[0][:, 0].tolist()) == {5, 7}
    again, entropy = distribution.log_prob_and_entropy(logits, raw)
    torch.testing.assert_close(again, log_probs)
    assert entropy[0].item() == pytest.approx(math.log(2) - 0.25 * math.log(0.25) - 0.75 * math.log(0.75))


def test_native_sampling_draws_what_torch_draws():
    outputs = torch.randn(2000, 4).index_fill(1, torch.tensor(2), ILLEGAL)
    categorical, greedy = distribution_for(describe(spaces.Discrete(4)), "actor-critic", 1.0), EpsilonGreedy(4)
    results = []
    for pair in ((categorical, greedy), (native(categorical), native(greedy))):
        torch.manual_seed(0)
        results.append([*pair[0].sample(outputs), pair[1].choose(outputs, 0.3)])
    torch.testing.assert_close(*results)
    chosen = results[0][2][:, 0]
    assert set(chosen.tolist()) == {0, 1, 3}
    assert (chosen != outputs.argmax(1)).float().mean() == pytest.approx(0.2, abs=0.03)


def test_the_gaussians_equal_torchs():
    torch.manual_seed(0)
    space, outputs = describe(spaces.Box(0, 4, (2,))), torch.randn(50, 4)
    gaussian = distribution_for(space, "actor-critic", 0.3)
    raw, log_probs = gaussian.sample(outputs[:, :2])
    normal = torch.distributions.Normal(outputs[:, :2], 0.3)
    expected = normal.log_prob(raw).sum(1), normal.entropy().sum(1)
    torch.testing.assert_close(gaussian.log_prob_and_entropy(outputs[:, :2], raw), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(log_probs, expected[0], atol=1e-4, rtol=1e-4)

    outputs = outputs.double() / 2
    raw, log_probs = distribution_for(space, "squashed", 1.0).sample(outputs)
    normal = torch.distributions.Normal(outputs[:, :2], outputs[:, 2:].exp())
    torch.testing.assert_close(log_probs, (normal.log_prob(raw.atanh()) - (1 - raw**2).log()).sum(1))


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (spaces.Box(0, 4, (1,)), [0, 0, 2, 3, 4]),
        (spaces.Box(2e6, 6e6, (1,)), [2e6, 2e6, 4e6, 5e6, 6e6]),
        (spaces.Box(20, np.inf, (1,)), [20, 20, 40, 50, 100]),
        (spaces.Box(-np.inf, 0, (1,)), [-4, -2, -1, -0.5, 0]),
        (spaces.Box(-3e38, 3e38, (1,)), [-3, -1, 0, 0.5, 3]),
        (spaces.Box(1, 5, (1,), int), [1, 1, 3, 4, 5]),
    ],
)
def test_raw_actions_span_any_box(space, expected):
    assert ActionDecoder(describe(space))(torch.tensor([[-3], [-1], [0], [0.5], [3]]))[0][:, 0].tolist() == expected


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize(
    ("dtype", "offset", "step"),
    [("f4", 0, 1e-20), ("f4", 2**23, 1), ("f8", 1e12, 1e-3), ("f8", 0, 1e-100), ("i8", 2**50, 1), ("u1", 200, 1)],
)
def test_normalising_keeps_any_signal_that_the_dtype_holds(fast, dtype, offset, step):
    signs = np.random.default_rng(0).integers(2, size=(900, 1))
    x = torch.from_numpy((offset + step * signs * [1, 0]).astype(dtype))  # the second value is constant
    normalizer = ObsNormalizer(describe(spaces.Box(0, 255, (2,), dtype)).leaves[0], True, 0.0, 10.0)
    normalizer = native(normalizer) if fast else normalizer
    for part in x.split([1, 299, 600]):
        normalizer.merge(normalizer.moments(part, None))
    y = normalizer(x).numpy()
    assert np.ptp(y[:, 0]) == pytest.approx(1 / signs.std(), rel=0.1) and abs(y).max() < 2.1
    assert (y[:, 1] == 0).all()


@pytest.mark.parametrize("floor", [0.1, 2.0])
def test_a_pixel_that_has_never_changed_is_amplified_only_as_far_as_the_floor(floor):
    made = algorithm("ppo", spaces.Box(0, 1, (8, 8, 1)), normalize_obs=True, pixel_floor=floor)
    (normalizer,), x = made.context.networks.inputs, torch.zeros(2, 64)
    x[0, :32] = 1  # half of the pixels have a variance of 1/4
    normalizer.merge(normalizer.moments(x, None))
    expected = 0.5 / (1 / 4 + floor / 8) ** 0.5, 1 / (floor / 8) ** 0.5
    assert normalizer(torch.ones(1, 64))[0, [0, -1]].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("fast", [False, True])
def test_standardised_observations_stop_at_obs_limit(fast):
    (normalizer,) = algorithm("ppo", normalize_obs=True, obs_limit=3).context.networks.inputs
    normalizer = native(normalizer) if fast else normalizer
    normalizer.merge(normalizer.moments(torch.tensor([[-1.0] * 3, [1.0] * 3]), None))
    assert normalizer(torch.tensor([[-5.0, 2.0, 5.0]])).tolist() == [[-3, 2, 3]]


@pytest.mark.parametrize(("scaled", "heights"), [(False, [1, 1]), (True, [2, 10])])
def test_a_scaled_one_hot_has_a_mean_square_of_1_unless_that_passes_the_clip(scaled, heights):
    (one_hot,) = algorithm("ppo", spaces.MultiDiscrete([4, 400]), scale_one_hot=scaled).context.networks.inputs
    (x,) = one_hot(torch.tensor([[3, 7]]))
    assert x.nonzero()[:, 0].tolist() == [3, 11] and x[[3, 11]].tolist() == heights


def test_a_normaliser_passes_over_absent_rows_and_rewards_are_clipped():
    normalizer, returns = RewardNormalizer(True), torch.tensor([1e6, 3.0, -4.0, 0.0, 0.0])
    normalizer.merge(normalizer.moments(returns, torch.zeros(5, dtype=torch.bool)))
    normalizer.merge(normalizer.moments(returns, torch.arange(5) > 0))
    assert normalizer(torch.tensor([5.0, -1000.0])).tolist() == pytest.approx([2, -10])
