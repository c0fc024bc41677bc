"""Each algorithm's update, against the gradient of a plain reference written from its paper."""

import copy
import math

import pytest
import torch
from gymnasium import spaces
from parts import BOX, PLAIN_STEP, TWO, algorithm, gradient, learn, rollout, weights
from torch import nn
from torch.distributions import Categorical, Normal

from asyncrl.algos import Transitions
from asyncrl.algos.sac.histogram import Histogram
from asyncrl.algos.sac.sac import soft_values
from asyncrl.nets.distributions import ILLEGAL


def assert_steps_down(loss, module, update):
    expected, before = gradient(loss, module), weights(module)
    result = update()
    assert expected.abs().max() > 1e-3
    torch.testing.assert_close(before - weights(module), expected, atol=2e-5, rtol=2e-3)
    return result


def vtrace(batch, ended, values, following, ratios, lam):
    """Espeholt et al., equation 1, as its recursion. The advantages are not yet weighted."""
    targets, advantages, rho = torch.zeros_like(values), torch.zeros_like(values), ratios.clamp(max=1)
    for t in reversed(range(len(values))):
        ahead = targets[t + 1] - values[t + 1] if t + 1 < len(values) else 0
        delta = batch.rewards[t] + batch.discounts[t] * following[t] - values[t]
        advantages[t] = delta + batch.discounts[t] * lam * ahead * ~ended[t]
        targets[t] = values[t] + rho[t] * advantages[t]
    return targets, advantages, rho


def actor_critic_terms(made, batch, following, ended, off_policy):
    policy, obs = made.policy, batch.obs[0]
    if batch.actions.is_floating_point():
        distribution = Normal(policy.actor(obs), policy.distribution.log_std.exp())
        log_probs, entropy = distribution.log_prob(batch.actions).sum(-1), distribution.entropy().sum(-1).mean()
        bound = 0.01 * (distribution.mean.abs() - 1).relu().square().sum(-1).mean()
    else:
        distribution = Categorical(logits=policy.actor(obs))
        log_probs, entropy, bound = distribution.log_prob(batch.actions[..., 0]), distribution.entropy().mean(), 0
    values = policy.critic(obs)[..., 0]
    with torch.no_grad():
        ratios = (log_probs - batch.extras["log_probs"]).exp() if off_policy else torch.ones_like(values)
        targets, advantages, rho = vtrace(batch, ended, values, policy.critic(following)[..., 0], ratios, 0.8)
        advantages = rho * (advantages - advantages.mean()) / advantages.std(correction=0)
    return log_probs, advantages, targets, 0.5 * (values - targets).square().mean() - 0.1 * entropy + bound, entropy


ACTOR_CRITIC = {**PLAIN_STEP, "lam": 0.8, "entropy_weight": 0.1, "normalize_advantages": True}


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize("name", ["a3c", "impala", "ppo"])
def test_policy_gradients(name, continuous):
    made = algorithm(name, BOX, BOX if continuous else TWO, epochs=1, minibatches=1, **ACTOR_CRITIC)
    batch, following, ended = rollout(continuous=continuous)
    log_probs, advantages, targets, rest, entropy = actor_critic_terms(made, batch, following, ended, name != "a3c")
    explained = 1 - (targets - made.policy.critic(batch.obs[0])[..., 0]).var() / targets.var()
    loss = rest - (log_probs * advantages).mean()  # PPO's gradient too, while its ratios are 1
    norm = gradient(loss, made.policy).norm()
    (stats,) = assert_steps_down(loss, made.policy, lambda: learn(made, batch))
    found = [stats[key].item() for key in ("entropy", "explained_variance", "grad_norm")]
    assert found == pytest.approx([entropy.item(), explained.item(), norm.item()], rel=1e-3)
    assert ("action_std" in stats) == continuous


def test_ppo_clips_a_ratio_only_where_that_gains():
    made, (batch, following, ended) = algorithm("ppo", **ACTOR_CRITIC), rollout()
    log_probs, advantages, targets, rest, _ = actor_critic_terms(made, batch, following, ended, True)
    prox = batch.extras["log_probs"]
    ratios = (log_probs - prox).exp()
    gains = [min(r * a, r.clamp(0.8, 1.2) * a) for r, a in zip(ratios.flatten(), advantages.flatten(), strict=True)]
    batch = batch._replace(extras={"prox_log_probs": prox, "targets": targets, "advantages": advantages})
    stats = assert_steps_down(rest - sum(gains) / 20, made.policy, lambda: made.update(batch, torch.arange(20)))
    assert 0 < stats["clip_fraction"] == ((ratios - 1).abs() > 0.2).float().mean() < 1
    assert stats["approx_kl"].item() == pytest.approx((ratios - 1 - ratios.log()).mean().item(), rel=1e-4)


@pytest.mark.filterwarnings("ignore:PPO turns")
@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.BatchNorm1d(3)])
def test_ppos_first_ratio_is_1_whatever_the_model(layer):
    made = algorithm("ppo", model=lambda space: nn.Sequential(nn.Linear(3, 3), layer))
    assert learn(made, rollout(16)[0])[0]["approx_kl"] < 1e-9


def test_the_floor_pushes_up_only_the_legal_actions_below_it():
    distribution = algorithm("ppo", actions=spaces.MultiDiscrete([4, 2])).policy.distribution
    logits = torch.tensor([[0.9, 0.09, 0.01, 0.0, 0.5, 0.5]]).log().clamp(min=ILLEGAL)
    assert distribution.shortfall(logits, torch.tensor(0.15)).item() == pytest.approx(math.log(0.15 / 3 / 0.01) / 3)
    assert distribution.shortfall(logits, torch.tensor(0.0)).item() == 0


@pytest.mark.parametrize(("total", "span"), [(1000, 1000), (5_000_000, 1_000_000)])
def test_the_floor_falls_to_0_over_the_run_or_its_first_million_steps(total, span):
    made, floors = algorithm("ppo", action_floor=0.4), []
    made.context.total_steps = total
    for share in (0, 0.75, 1.1):
        made.context.steps = int(share * span)
        learn(made, rollout()[0])
        floors.append(made.floor.item())
    assert floors == pytest.approx([0.4, 0.1, 0])


def test_target_kl_leaves_a_rollout_early():
    counts = [len(learn(algorithm("ppo", lr=0.01, target_kl=kl), rollout(16)[0])) for kl in (None, 10.0, 1e-4)]
    assert counts == [16, 16, 2]


@pytest.mark.parametrize(("name", "settings", "count"), [("a3c", {}, 20), ("ppo", {"minibatches": 4}, 5)])
def test_summed_losses_scale_by_the_steps_in_each_update(name, settings, count):
    norms = [learn(algorithm(name, sum_losses=on, **settings), rollout()[0])[0]["grad_norm"] for on in (False, True)]
    assert norms[1].item() == pytest.approx(count * norms[0].item(), rel=1e-4)


@pytest.mark.parametrize("name", ["nstep-q", "one-step-q", "sarsa", "pqn"])
def test_q_learning_on_rollouts(name):
    made = algorithm(name, lam=0.6, epochs=1, minibatches=1, epsilon=(0.0,), epsilon_steps=1, **PLAIN_STEP)
    made.context.previous_steps = made.context.steps = 1
    batch, following, ended = rollout()
    online, lam = made.policy.actor, {"nstep-q": 1, "pqn": 0.6}.get(name, 0)
    with torch.no_grad():
        ahead = (online if name == "pqn" else made.target.module.actor)(following)
        chosen = ahead.argmax(-1, keepdim=True)
        if name == "sarsa":
            chosen = online(following).argmax(-1, keepdim=True)
            chosen[:-1] = torch.where(ended[:-1, :, None], chosen[:-1], batch.actions[1:])
        ahead, targets = ahead.gather(-1, chosen)[..., 0], torch.zeros(5, 4)
        for t in reversed(range(5)):
            mixed = ahead[t] if t == 4 else torch.where(ended[t], ahead[t], lam * targets[t + 1] + (1 - lam) * ahead[t])
            targets[t] = batch.rewards[t] + batch.discounts[t] * mixed
    loss = (online(batch.obs[0]).gather(-1, batch.actions)[..., 0] - targets).square().mean()
    (stats,) = assert_steps_down(loss, made.policy, lambda: learn(made, batch))
    assert stats["q_loss"].item() == pytest.approx(loss.item(), rel=1e-4)


def transitions(continuous):
    batch, following, _ = rollout(continuous=continuous)
    columns = (x.flatten(0, 1) for x in (batch.obs[0], batch.actions, batch.rewards, batch.discounts, following))
    obs, actions, rewards, discounts, following = columns
    return Transitions(
        [obs], actions.tanh() if continuous else actions, rewards, discounts, [following], torch.rand(20)
    )


@pytest.mark.parametrize(("dueling", "alpha"), [(False, 0), (True, 0), (True, 0.6)])
@pytest.mark.parametrize("double", [False, True])
def test_dqn(double, dueling, alpha):
    def q(policy, obs):
        advantages = policy.actor(obs)
        return policy.critic(obs) + advantages - advantages.mean(1, keepdim=True) if dueling else advantages

    made, batch = (
        algorithm("dqn", double=double, dueling=dueling, advantage_learning=alpha, **PLAIN_STEP),
        transitions(False),
    )
    rows, frozen = torch.arange(20), q(made.target.module, batch.next_obs[0])
    best = (q(made.policy, batch.next_obs[0]) if double else frozen).argmax(1)
    assert (best != frozen.argmax(1)).any() == double
    made.widening.fill_(alpha)
    now = q(made.policy, batch.obs[0])
    chosen = now[rows, batch.actions[:, 0]]
    errors = chosen - batch.rewards - batch.discounts * frozen[rows, best] + alpha * (now.amax(1) - chosen).detach()
    loss = (batch.weights * torch.where(errors.abs() < 1, errors**2 / 2, errors.abs() - 0.5)).mean()
    _, priorities = assert_steps_down(loss, made.policy, lambda: made.update(batch))
    torch.testing.assert_close(priorities, errors.abs())


def test_advantage_learning_sets_in_over_ten_times_the_exploration(monkeypatch):
    made, shares = algorithm("dqn", advantage_learning=0.8, epsilon_steps=100), []
    monkeypatch.setattr("asyncrl.algos.Replay.batches", lambda self: ())
    for made.context.steps in (0, 250, 1000, 5000):
        learn(made, rollout()[0])
        shares.append(made.widening.item())
    assert shares == pytest.approx([0, 0.2, 0.8, 0.8])


@pytest.mark.parametrize("name", ["dqn", "nstep-q"])
def test_the_target_network_is_renewed_at_each_multiple_of_target_steps(name, monkeypatch):
    made, renewed = algorithm(name, target_steps=50), []
    monkeypatch.setattr("asyncrl.algos.Replay.batches", lambda self: ())
    for steps in range(20, 170, 20):
        made.context.previous_steps, made.context.steps = steps - 20, steps
        made.optimizer.weights.add_(0.01)
        before = weights(made.policy)
        learn(made, rollout()[0])
        renewed += [steps] * torch.equal(weights(made.target), before)
    assert renewed == [60, 100, 160]


def test_sacs_value_lies_between_the_critics_mean_and_the_lower_one():
    q = torch.tensor([[0.0, 5.0, 2.0], [2.0, 1.0, 8.0]])  # The means are 1, 3 and 5, and the gaps 2, 4 and 6.
    assert soft_values(q, torch.zeros(3), torch.ones(()), 0.8).tolist() == pytest.approx([0.2, 1.4, 2.6])


def test_sac_is_pessimistic_from_the_first_termination_on():
    made, batch = algorithm("sac", BOX, BOX, trust_until_termination=True), rollout(continuous=True)[0]
    found = []
    for discounts in (0.9, 0, 0.9):
        learn(made, batch._replace(discounts=torch.full_like(batch.discounts, discounts)))
        found.append(made.pessimism.item())
    assert found == [0, 1, 1]


def test_an_optimizer_with_a_rate_of_its_own_leaves_the_others_theirs():
    made = algorithm("sac", BOX, BOX, lr=0.1)
    own = made.context.optimizer(torch.nn.Linear(2, 2), lr=0.025)
    for optimizer in made.context.optimizers:
        optimizer.schedule(0, 1)
    assert [made.actor_optimizer.lr.item(), own.lr.item()] == pytest.approx([0.1, 0.025])


@pytest.mark.parametrize("bins", [24, 32, 101])
def test_a_blurred_target_keeps_its_mean_and_a_far_one_stays_in_the_last_bins(bins):
    histogram, targets = Histogram(bins), torch.linspace(-4, 4, 801)
    torch.testing.assert_close(histogram.mean(histogram.spread(targets).log()), targets, atol=2e-4, rtol=2e-4)
    assert histogram.spread(torch.tensor([-1e30, 1e30])).argmax(1).tolist() == [0, bins - 1]


@pytest.mark.parametrize("native", [False, True])
def test_sacs_histograms_learn_by_cross_entropy(native, one_thread):
    settings = {"hidden": (8,), "value_bins": 20, "normalize_returns": True, "activation": "relu", **PLAIN_STEP}
    made, batch = algorithm("sac", BOX, BOX, native=native, **settings), transitions(True)
    batch = batch._replace(discounts=torch.zeros(20))
    (w0, w1), (b0, b1) = made.critics.heads.weights, made.critics.heads.biases
    logits = (torch.cat([batch.obs[0], batch.actions], 1) @ w0 + b0).relu() @ w1 + b1
    places = torch.linspace(-math.asinh(12), math.asinh(12), 20)
    blurred = Normal(batch.rewards.asinh()[:, None], 0.75 * (places[1] - places[0])).log_prob(places).softmax(1)
    losses = [nn.functional.cross_entropy(each, blurred, reduction="none") for each in logits]
    assert_steps_down((batch.weights * torch.stack(losses)).mean(), made.critics, lambda: made.update(batch))


def test_sac():
    def sample(obs):
        mean, log_std = made.policy.actor(obs).chunk(2, 1)
        normal = Normal(mean, log_std.clamp(-20, 2).exp())
        x = mean + normal.scale * torch.randn(20, 3)
        return x.tanh(), (normal.log_prob(x) - (1 - x.double().tanh() ** 2).log().float()).sum(1)

    def q(critics, index, obs, actions):
        (w0, w1), (b0, b1) = critics.heads.weights, critics.heads.biases
        return ((torch.cat([obs, 2 * actions], 1) @ w0[index] + b0[index]).tanh() @ w1[index] + b1[index])[:, 0]

    made, batch = algorithm("sac", BOX, BOX, hidden=(8,), tau=0.1, action_scale=2, **PLAIN_STEP), transitions(True)
    obs, next_obs, log_alpha = batch.obs[0], batch.next_obs[0], made.log_temperature[0]
    alpha, critics, frozen = log_alpha.exp().item(), copy.deepcopy(made.critics), weights(made.targets)
    torch.manual_seed(1)
    with torch.no_grad():
        actions, log_probs = sample(next_obs)
        lower = torch.minimum(*(q(made.targets.module, i, next_obs, actions) for i in (0, 1)))
        targets = batch.rewards + batch.discounts * (lower - alpha * log_probs)
    q_loss = sum((batch.weights * (q(critics, i, obs, batch.actions) - targets) ** 2).mean() for i in (0, 1)) / 2
    for param, grad in zip(critics.parameters(), torch.autograd.grad(q_loss, [*critics.parameters()]), strict=True):
        param.data -= grad
    actions, log_probs = sample(obs)
    policy_loss = (alpha * log_probs - torch.minimum(*(q(critics, i, obs, actions) for i in (0, 1)))).mean()
    torch.manual_seed(1)
    assert_steps_down(policy_loss, made.policy, lambda: made.update(batch))
    torch.testing.assert_close(weights(made.critics), weights(critics), atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(weights(made.targets), 0.9 * frozen + 0.1 * weights(critics), atol=1e-4, rtol=1e-3)
    assert log_alpha.item() == pytest.approx(math.log(alpha) + log_probs.mean().item() - 3, abs=1e-3)


@pytest.mark.parametrize("lstm", [0, 4])
@pytest.mark.parametrize("name", ["a3c", "impala", "ppo", "pqn", "nstep-q"])
def test_absent_slots_change_no_gradient(name, lstm):
    def update(columns):
        made = algorithm(name, lstm=lstm, epochs=1, minibatches=1, normalize_advantages=True, **PLAIN_STEP)
        whole = rollout()[0]
        batch = whole._replace(
            obs=[whole.obs[0][:, :columns]],
            **{key: getattr(whole, key)[:, :columns] for key in ("actions", "rewards", "discounts", "first")},
            present=(torch.arange(4) < 2).repeat(5, 1) if columns == 4 else None,
            state=torch.zeros(columns, 8) if lstm else None,
            extras={"log_probs": whole.extras["log_probs"][:, :columns]},
        )
        ends = whole.ends._replace(obs=[whole.ends.obs[0][:columns]], state=batch.state, truncated=torch.zeros(0))
        before = weights(made.policy)
        learn(made, batch._replace(ends=ends))
        return weights(made.policy) - before

    alone = update(2)
    assert alone.abs().max() > 0.01
    torch.testing.assert_close(update(4), alone, atol=1e-5, rtol=1e-3)
