"""Soft actor-critic with a learnt temperature (Haarnoja et al. 2018)."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from asyncrl.algos.algorithm import Algorithm, captured
from asyncrl.algos.sac.fused import Pessimism, SoftUpdates, plan_soft_updates
from asyncrl.algos.sac.histogram import LIMIT, Histogram
from asyncrl.learning.batch import Batch
from asyncrl.learning.context import Context
from asyncrl.learning.replay import Sequences, Transitions
from asyncrl.learning.stats import Stats
from asyncrl.nets.encoders import Encoder, Obs
from asyncrl.nets.native.stack import Kernel, is_untouched
from asyncrl.settings.fields import constant, setting
from asyncrl.settings.presets import Presets

SOAP_PERIOD = 200  # Replayed gradients change slowly, so their eigenbases last for this many updates.
FEWEST_BINS = 16  # With fewer, ordinary targets would be blurred past the ends of the histogram.


def soft_values(q: Tensor, log_probs: Tensor, temperature: Tensor, pessimism: Pessimism) -> Tensor:
    """Returns the two critics' [2, N] values of sampled actions as one, from their mean to the lower, plus a bonus."""
    return q.mean(0).lerp(torch.minimum(q[0], q[1]), pessimism.of(q)) - temperature * log_probs


class Critics(nn.Module):
    """The two Q-networks run as one batched product. If the policy has an LSTM, they take its `features`."""

    def __init__(self, context: Context, action_scale: float = 1.0, features: int = 0, bins: int = 0) -> None:
        super().__init__()
        if not features:
            self.encoder = context.encoder()
        self.action_scale = action_scale
        self.histogram = Histogram(bins) if bins else None
        inputs = (features or self.encoder.size) + context.action_size
        self.heads = context.mlp(inputs, bins or 1, copies=2, gain=0.01 if bins else 1.0)

    def outputs(self, features: Tensor, actions: Tensor) -> Tensor:
        return self.heads(torch.cat([features, self.action_scale * actions], 1)).float()

    def forward(self, features: Tensor, actions: Tensor) -> Tensor:
        outputs = self.outputs(features, actions)
        return self.histogram.mean(outputs) if self.histogram else outputs.squeeze(-1)


class SAC(Algorithm):
    """SAC takes Box actions. It learns from a replay memory, at a set ratio of sampled transitions to env steps."""

    @dataclass(frozen=True)
    class Config:
        tau: float = setting(0.005, "The target critics move this fraction of the way at each update.", 0, 1)
        temperature: float = setting(0.2, "The entropy bonus starts with this weight, known as alpha.", 0, above=True)
        target_entropy: float = setting(-1.0, "The temperature steers the entropy of each action dimension to this.")
        pessimism: float = constant(1.0, "At 1 the lower of the two critics counts, and at 0 their mean.", 0, 1)
        pessimism_gap: float = constant(
            0.0, "If the median gap between the two critics is below this, `pessimism` is lowered in proportion.", 0
        )
        actor_lr_share: float = constant(1.0, "The actor and the temperature learn at this share of `lr`.", 0, 1000)
        policy_delay: int = setting(1, "The critics are updated this many times for each update of the actor.", 1)
        action_scale: float = constant(1.0, "The critics see each action multiplied by this.", 0, 1000, above=True)
        value_bins: int = setting(
            0,
            f"Each critic gives a histogram with this many bins, which must be at least {FEWEST_BINS} and needs "
            "`normalize_returns`. At 0 it gives one number, which is learnt by its squared error.",
            0,
            1000,
        )
        sequence: int = setting(16, "With `lstm`, transitions are replayed in sequences of this many steps.", 1, 10_000)

    config: Config
    fixed_by_weights = ("action_scale", "value_bins")

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__(config, context)
        if 0 < config.value_bins < FEWEST_BINS:
            raise ValueError(f"value_bins must be 0 or at least {FEWEST_BINS}; got {config.value_bins}")
        if config.value_bins and not context.rewards.config.normalize_returns:
            raise ValueError(
                f"value_bins={config.value_bins} needs normalize_returns, since the bins have a fixed range. Set "
                "normalize_returns=true, or start a new run with value_bins=0."
            )
        self.policy = policy = context.policy("squashed")
        features = policy.encoder.size + policy.lstm.hidden_size if policy.lstm else 0
        self.critics = Critics(context, config.action_scale, features, config.value_bins)
        self.targets = context.target(self.critics)
        self.log_temperature = nn.ParameterList([torch.tensor(math.log(config.temperature))])
        # The actor and the critics share one memory, which only the critics' loss trains.
        shared = (policy.encoder, policy.lstm) if policy.lstm else ()
        self.critic_optimizer = context.optimizer(self.critics, *shared)
        self.actor_optimizer = context.optimizer(policy.actor if shared else policy, self.log_temperature)
        self.critic_optimizer.soap_period = self.actor_optimizer.soap_period = SOAP_PERIOD
        self.actor_optimizer.lr_share = config.actor_lr_share
        self.replay = context.replay()
        self._kernel = Kernel(plan_kernel)
        self._critic_updates = 0

    @property
    def _pessimism(self) -> Pessimism:
        return Pessimism(self.config.pessimism, self.config.pessimism_gap)

    def learn(self, rollout: Batch) -> Iterator[Stats]:
        yield dict.fromkeys(("q_loss", "q_mean", "policy_loss", "entropy"), math.nan)  # These are null at first.
        for batch in self.replay.sequences(self.config.sequence) if self.policy.lstm else self.replay.batches():
            stats, errors = self.update(batch)
            self.replay.update_priorities(errors)
            yield stats

    def sample(self, obs: Obs) -> tuple[Tensor, Tensor]:
        return self._sample_from(self.policy.predict(obs)[0])

    def _sample_from(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        actions, log_probs = self.policy.distribution.sample(outputs)
        assert log_probs is not None
        return actions, log_probs

    def update(self, batch: Transitions | Sequences) -> tuple[Stats, Tensor]:
        config, log_temperature = self.config, self.log_temperature[0]
        actors_turn = self._critic_updates % config.policy_delay == 0
        self._critic_updates += 1
        if isinstance(batch, Transitions) and (native := self._native_updates(batch)):
            stats, errors, features = native.critics_step(
                batch, log_temperature, self._pessimism, self.critic_optimizer
            )
            self.targets.update(config.tau)
            if actors_turn:
                goal = config.target_entropy * self.context.action_size
                stats |= native.actor_step(features, log_temperature, self._pessimism, goal, self.actor_optimizer)
            return stats, errors
        stats, errors, features = self._update_critics(batch)
        return stats | self._update_actor(batch, features) if actors_turn else stats, errors

    @torch.no_grad()
    def _target_values(self, features: Tensor, actions: Tensor, log_probs: Tensor) -> Tensor:
        return soft_values(self.targets(features, actions), log_probs, self.log_temperature[0].exp(), self._pessimism)

    @captured
    def _update_critics(self, batch: Transitions | Sequences) -> tuple[Stats, Tensor, Tensor]:
        if isinstance(batch, Sequences):
            features = batch.features(self.policy)
            with torch.no_grad():
                targets = batch.targets(
                    self._target_values(features, *self._sample_from(self.policy.outputs(features, batch.obs)))
                )
        else:
            features = self.critics.encoder(batch.obs)
            with torch.no_grad():
                ahead = self._target_values(self.targets.module.encoder(batch.next_obs), *self.sample(batch.next_obs))
                targets = torch.addcmul(batch.rewards, batch.discounts, ahead)
        actions, targets, weights = batch.actions.flatten(0, -2), targets.flatten(), batch.weights.flatten()
        if self.config.value_bins and (histogram := self.critics.histogram):
            logits = self.critics.outputs(features, actions)
            q, losses = histogram.mean(logits), histogram.loss(logits, targets)
        else:
            q = self.critics(features, actions)
            losses = (q - targets).square()
        norm = self.critic_optimizer.step((weights * losses).mean())
        self.targets.update(self.config.tau)
        q = q.detach()
        q_loss = (weights * (q - targets).square()).mean()
        stats: Stats = {"q_loss": q_loss, "q_mean": batch.mean(q.mean(0)), "grad_norm": norm}
        return stats, (q - targets).abs().amax(0), features.detach()

    @captured
    def _update_actor(self, batch: Transitions | Sequences, features: Tensor) -> Stats:
        log_temperature = self.log_temperature[0]
        temperature = log_temperature.detach().exp()
        is_recurrent = isinstance(batch, Sequences)
        actions, log_probs = (
            self._sample_from(self.policy.outputs(features, batch.obs)) if is_recurrent else self.sample(batch.obs)
        )
        policy_loss = -batch.mean(soft_values(self.critics(features, actions), log_probs, temperature, self._pessimism))
        entropy = -batch.mean(log_probs.detach())
        excess = entropy - self.config.target_entropy * self.context.action_size
        self.actor_optimizer.step(policy_loss + log_temperature * excess)
        return {"policy_loss": policy_loss, "entropy": entropy, "temperature": temperature}

    def _native_updates(self, batch: Transitions) -> SoftUpdates | None:
        """The kernel makes the same two updates sooner, unless a subclass or the user has changed a part of them."""
        if self.policy.native and getattr(self.sample, "__func__", None) is SAMPLE:
            for updates in self._kernel.steps_for(self):
                if updates.suits(batch, self.log_temperature[0]):
                    return updates
        return None

    def advise(self, metrics: Mapping[str, float]) -> list[str]:
        if self.config.value_bins and abs(metrics.get("q_mean", 0)) > 0.7 * LIMIT:
            return ["The values are near the end of the critics' histogram: try a lower gamma, or --set value_bins=0."]
        return []

    @classmethod
    def _preset_exceptions(cls, chosen: Mapping[str, Any]) -> dict[str, Any]:
        """A histogram needs normalised values, and is slow to train an LSTM."""
        return {"value_bins": 0} if chosen.get("lstm") or not chosen.get("normalize_returns") else {}

    presets: ClassVar[Presets] = {
        "all": {
            "num_envs": 4,
            "rollout": 8,
            "hidden": (256, 256),
            "activation": "relu",
            "normalize_returns": True,
            "temperature": 0.01,
            "optimizer": "adam",
            "lr": 1e-3,
            "max_norm": 1000.0,
            "replay_size": 1_000_000,
            "replay_ratio": 256.0,
            "batch_size": 256,
            "n_step": 1,
        },
        # An env step costs far less than an update, so these take 8 steps for each update, and make the most of it.
        "continuous": {
            "num_envs": 16,
            "hidden": (128, 128),
            "layer_norm": True,
            "optimizer": "soap",
            "soap_outputs": 64,
            "lr": 2e-3,
            "lr_decay": 200_000,
            "weight_decay": 0.01,
            "actor_lr_share": 0.5,  # A slow actor averages out the critics' noise instead of chasing it.
            "obs_limit": 3.0,  # Otherwise a value that is nearly always 0, such as a contact force, swamps the rest.
            "replay_size": 400_000,  # A step is replayed only 16 times, which should be while it is still recent.
            "replay_start": 5_000,
            "replay_ratio": 16.0,
            "batch_size": 128,
            "n_step": 2,
            "tau": 0.06,
            "pessimism_gap": 0.02,
            "target_entropy": -0.1,
            "policy_delay": 2,
            "value_bins": 32,
            "action_scale": 3.0,  # Otherwise a few small actions are lost among many standardised observations.
        },
        "grid": {"replay_size": 100_000, "replay_ratio": 64.0},
        "image": {"replay_size": 100_000, "replay_ratio": 64.0},
    }


SAMPLE = SAC.sample


def plan_kernel(sac: SAC) -> list[SoftUpdates]:
    critics, targets = sac.critics, sac.targets.module
    if type(critics) is not Critics or type(targets) is not Critics:
        return []
    plain = all(map(is_untouched, [*critics.modules(), *sac.targets.modules()]))
    same_features = type(critics.encoder) is Encoder and not list(critics.encoder.parameters())
    if not (plain and same_features and critics.action_scale == targets.action_scale):
        return []
    return plan_soft_updates(sac.policy, critics.heads, targets.heads, critics.action_scale, critics.histogram)
