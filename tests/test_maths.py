"""The algorithms' arithmetic, against plain references."""

import math
import threading

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from asyncrl import vtrace
from asyncrl.algos.actor_critic import actor_critic_loss, ppo_loss
from asyncrl.algos.batch import Batch, Steps
from asyncrl.algos.distributions import ILLEGAL, distribution_for
from asyncrl.algos.qlearning import next_values, q_loss
from asyncrl.algos.stack import RELU, TANH, Stack
from asyncrl.train.agent import build_policy
from asyncrl.train.settings import Settings
from asyncrl.train.spaces import describe, rebuild

unit = st.floats(0, 1)


@given(
    length=st.integers(1, 8), lam=unit, rho_clip=st.floats(0.5, 3), c_clip=st.floats(0.5, 3), seed=st.integers(0, 99)
)
def test_vtrace_equals_the_literal_formula(length, lam, rho_clip, c_clip, seed):
    rng = np.random.default_rng(seed)
    rewards, values, log_ratios, finals = rng.normal(size=(4, length, 3))
    bootstrap, ending = rng.normal(size=3), rng.integers(5, size=(length, 3))
    discounts, truncated = np.where(ending == 0, 0, 0.9), ending == 1
    options = {"lam": lam, "rho_clip": rho_clip, "c_clip": c_clip, "final_values": finals[truncated]}
    targets, advantages = vtrace(
        rewards, discounts, values, bootstrap, log_ratios=log_ratios, truncated=truncated, **options
    )
    rho, c = np.minimum(rho_clip, np.exp(log_ratios)), lam * np.minimum(c_clip, np.exp(log_ratios))
    following = np.where(truncated, finals, np.vstack([values[1:], bootstrap]))
    deltas = rho * (rewards + discounts * following - values)
    for b in range(3):
        for s in reversed(range(length)):
            end = next((t for t in range(s, length) if ending[t, b] < 2), length - 1)
            terms = [0.9 ** (t - s) * c[s:t, b].prod() * deltas[t, b] for t in range(s, end + 1)]
            assert targets[s, b] == pytest.approx(values[s, b] + sum(terms))
            ahead = following[s, b] if s == end else lam * targets[s + 1, b] + (1 - lam) * values[s + 1, b]
            assert advantages[s, b] == pytest.approx(
                rho[s, b] * (rewards[s, b] + discounts[s, b] * ahead - values[s, b])
            )


def test_on_policy_vtrace_is_the_n_step_return_and_shapes_are_checked():
    rewards, discounts = torch.tensor([[1.0], [2.0], [4.0]]), torch.full((3, 1), 0.5)
    targets, _ = vtrace(rewards, discounts, torch.randn(3, 1, requires_grad=True), torch.tensor([8.0]))
    torch.testing.assert_close(targets, torch.tensor([[4.0], [6.0], [8.0]]))
    with pytest.raises(ValueError, match=r"bootstrap must have shape \(1,\)"):
        vtrace(rewards, discounts, rewards, rewards)


@given(
    image=st.sampled_from([(1, 1, 3), (1, 1, 300), (9, 13, 3), (20, 20, 1), (40, 40, 4)]),
    convs=st.lists(st.tuples(st.sampled_from([5, 8, 16, 27]), st.integers(2, 5), st.integers(1, 3)), max_size=3),
    widths=st.lists(st.integers(1, 70), min_size=1, max_size=3),
    activation=st.sampled_from([RELU, TANH]),
    channels_first=st.booleans(),
    rows=st.sampled_from([1, 7, 50]),
)
def test_the_native_network_equals_torch_forward_and_backward(image, convs, widths, activation, channels_first, rows):
    torch.manual_seed(0)
    stack = Stack(image, widths, activation, convs=convs, channels_first=channels_first, head_gain=1.0)
    for param in stack.parameters():
        param.data += 0.02 * torch.randn_like(param)
    x, weights = torch.randn(rows, math.prod(image), requires_grad=True), torch.randn(rows, widths[-1])
    results = []
    for stack.native in (True, False):
        y = stack(x)
        results.append([y, *torch.autograd.grad((y * weights).sum(), [x, *stack.parameters()])])
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() <= 2e-3 * theirs.norm()  # a ReLU on its corner may go either way
    assert (stack.on_arrays()(x.detach().numpy()) == results[0][0].detach().numpy()).all()


def test_threads_share_a_batch_repeatably_and_none_is_left(monkeypatch):
    def gradients(threads):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        y = stack(x)
        return [y, *torch.autograd.grad(y.square().sum(), [x, *stack.parameters()])]

    def start(thread, original=threading.Thread.start):
        started.append(thread)
        original(thread)

    started = []
    monkeypatch.setattr(threading.Thread, "start", start)
    torch.manual_seed(0)
    stack, x = Stack((40, 40, 4), [128], TANH, convs=Settings().convs), torch.randn(301, 6400, requires_grad=True)
    expected, stack.native = gradients(1), True
    shared = gradients(3)
    for ours, theirs in zip(shared, expected, strict=True):
        assert (ours - theirs).norm() <= 1e-4 * theirs.norm()
    torch.testing.assert_close(gradients(3), shared, rtol=0, atol=0)
    assert started
    assert not any(thread.is_alive() for thread in started)


def test_categorical_samples_follow_their_probabilities_and_the_mask():
    distribution = distribution_for(describe(spaces.MultiDiscrete([3, 2], start=[5, 0])))
    logits = np.tile(np.array([0, ILLEGAL, math.log(3), 0, 0], "f4"), (40_000, 1))
    choices, log_probs = distribution.sample(logits, np.random.default_rng(0))
    assert np.bincount(choices[:, 0]) / len(choices) == pytest.approx([0.25, 0, 0.75], abs=0.01)
    assert np.exp(log_probs) == pytest.approx(np.where(choices[:, 0], 0.375, 0.125), rel=1e-5)
    assert set(distribution.action(choices)[:, 0]) == {5, 7}
    again, entropy = distribution.log_prob_and_entropy(torch.tensor(logits), torch.tensor(choices))
    torch.testing.assert_close(again, torch.tensor(log_probs))
    assert entropy[0].item() == pytest.approx(math.log(2) - 0.25 * math.log(0.25) - 0.75 * math.log(0.75))


def test_gaussian_equals_torchs():
    distribution, outputs = distribution_for(describe(spaces.Box(0, 4, (2,)))), torch.randn(50, 4)
    choices, log_probs = map(torch.tensor, distribution.sample(outputs.numpy(), np.random.default_rng(0)))
    normal = torch.distributions.Normal(outputs[:, :2], outputs[:, 2:].exp())
    expected = normal.log_prob(choices).sum(1), normal.entropy().sum(1)
    torch.testing.assert_close(distribution.log_prob_and_entropy(outputs, choices), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(log_probs, expected[0], atol=1e-4, rtol=1e-4)
    assert distribution.action(np.array([[-0.5, 3]])).tolist() == [[1, 4]]


def table(algo, outputs, values=None):
    """A policy for three states that looks its outputs up."""
    both = describe(spaces.Discrete(3)), describe(spaces.Discrete(2))
    policy = build_policy(both, Settings(algo=algo, hidden=()), None)
    policy.actor.weight0.data = torch.tensor(outputs, dtype=torch.float32)
    if values:
        policy.critic.weight0.data = torch.tensor(values, dtype=torch.float32)[:, None]
    return policy


def column(*values):
    return torch.tensor(values)[:, None]


# States 0 and 1, action 0 in both, rewards 1 and 2, then a bootstrap of 8.
STEPS = Steps([column(0, 1)], None, column(True, False), None, column(0, 0)[..., None])
BATCH = Batch(STEPS, column(0.0, 0.0), column(1.0, 2.0), column(0.5, 0.5), torch.tensor([8.0]))


@pytest.mark.parametrize(("algo", "target"), [("nstep-q", 1 + 3), ("one-step-q", 1 + 10), ("sarsa", 1 + 5)])
def test_q_targets(algo, target):
    online, frozen = table(algo, [[1, 9], [2, 9], [0, 0]]), table(algo, [[7, 7], [10, 20], [0, 0]])
    assert q_loss(online, frozen, BATCH, algo=algo).item() == pytest.approx(((target - 1) ** 2 + (6 - 2) ** 2) / 2)


def test_double_dqn_lets_the_online_network_choose():
    frozen, online = torch.tensor([[1.0, 5.0]]), torch.tensor([[3.0, 2.0]])
    assert (next_values(frozen, None).item(), next_values(frozen, online).item()) == (5, 1)


def test_policy_gradient_losses():
    policy, half = table("a3c", [[0, 0]] * 3, [1, 2, 0]), math.log(0.5)
    weights = {"value_weight": 0.5, "entropy_weight": 0.1}
    for off_policy, (a, b) in ((False, (3, 4)), (True, (0.5 * (1 + 0.5 * 2), 2))):  # the advantages; each ratio is 1/2
        loss = actor_critic_loss(policy, BATCH, off_policy=off_policy, lam=1, normalize_advantages=False, **weights)
        assert loss.item() == pytest.approx(0.5 * (a * a + b * b) / 2 - half * (a + b) / 2 + 0.1 * half)
    anchor = column(half, half) - math.log(2)  # ratios of 2: clipped where that gains, and not where it loses
    loss = ppo_loss(policy, STEPS, anchor, column(1.0, 4.0), column(1.0, -1.0), clip=0.2, **weights)
    assert loss.item() == pytest.approx(0.5 * 4 / 2 - (1.2 - 2) / 2 + 0.1 * half)


def test_an_lstm_forgets_at_an_episodes_start():
    policy = build_policy((describe(spaces.Box(0, 1, (2,))), describe(spaces.Discrete(2))), Settings(lstm=4), None)
    obs, first = torch.randn(6, 2), column(False, False, False, True, False, False)
    whole, _ = policy.features([obs], torch.randn(1, 8), first)
    state = torch.zeros(1, 8)
    for t in range(3, 6):
        features, state = policy.features([obs[t : t + 1]], state)
        torch.testing.assert_close(features[0], whole[t])


def test_spaces_survive_being_stored():
    box = spaces.Box(np.array([0, -np.inf]), np.array([1, 2]), dtype=float)
    rest = spaces.Discrete(3, start=2), spaces.MultiBinary(4), spaces.MultiDiscrete([[2, 3]]), spaces.Box(0, 9, (), int)
    space = spaces.Dict([("b", box), ("a", spaces.Tuple(rest))])
    assert rebuild(describe(space)) == space


@pytest.mark.parametrize("image", [(20, 20, 1), (40, 40, 4), (9, 31, 2), (84, 84, 4)])
def test_every_pixel_reaches_the_output(image):
    x = torch.randn(8, math.prod(image), requires_grad=True)
    Stack(image, [8], TANH, convs=Settings().convs)(x).sum().backward()
    assert x.grad.abs().sum(0).all()
