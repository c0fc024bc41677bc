"""Soft actor-critic with a learnt temperature (Haarnoja et al. 2018). On a CPU, `fused.py` speeds it up."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from asyncrl.algos.algorithm import Algorithm, captured
from asyncrl.algos.sac.critics import Critics
from asyncrl.algos.sac.fused import SoftUpdate
from asyncrl.algos.twins import fused
from asyncrl.learning.batch import Batch
from asyncrl.learning.context import Context
from asyncrl.learning.draws import Sequences, Transitions
from asyncrl.learning.stats import Stats
from asyncrl.nets.encoders import Obs
from asyncrl.settings.fields import constant, setting
from asyncrl.settings.presets import Presets

SOAP_PERIOD = 200  # Replayed gradients change slowly, so their eigenbases last for this many updates.
LAST_ANCHOR = 1e-3  # The weight of the penalty for leaving the starting policy falls from 1 to this.
FEWEST_BINS = 16  # With fewer, ordinary targets would be blurred past the ends of the histogram.

# An env step costs far less than an update, so these take 4 steps for each update, and make the most of it.
FOR_THE_CLOCK = {
    "num_envs": 16,
    "hidden": (128, 128),
    "layer_norm": True,
    "optimizer": "soap",
    "soap_outputs": 64,
    "lr": 2e-3,
    "eps": 1e-8,  # Where one action changes a value little, the actor's gradients are far below SOAP's usual eps.
    "lr_decay": 200_000,
    "obs_limit": 3.0,  # Otherwise a value that is nearly always 0, such as a contact force, swamps the rest.
    "replay_size": 400_000,  # A step is replayed only 32 times, which should be while it is still recent.
    "replay_start": 5_000,
    "replay_ratio": 32.0,
    "batch_size": 128,
    "n_step": "auto",  # Longer returns settle on the first gait that works, so 3 steps are not always best.
    "tau": 0.06,
    "trust_until_termination": True,  # Where nothing can be lost for good, pessimism only slows learning.
    "auto_entropy": -0.5,
    "search_changes": 100,
    "policy_delay": 2,
    "action_scale": 3.0,  # Otherwise a few small actions are lost among many standardised observations.
}
# With half the updates, values have to travel further in each.
FEWER_UPDATES = {"replay_ratio": 16.0, "n_step": 3}


def soft_values(q: Tensor, log_probs: Tensor, temperature: Tensor, pessimism: Tensor | float) -> Tensor:
    """Return the two critics' [2, N] values of sampled actions as one, plus the entropy bonus.

    The value lies `pessimism` of the way from the critics' mean to the lower one.
    """
    return q.mean(0).lerp(torch.minimum(q[0], q[1]), pessimism) - temperature * log_probs


class SAC(Algorithm):
    """SAC takes Box actions. It learns from a replay memory, at a set ratio of sampled transitions to env steps."""

    @dataclass(frozen=True)
    class Config:
        tau: float = setting(0.005, "Fraction of the way that the target critics move at each update.", 0, 1)
        temperature: float = setting(0.2, "Initial weight of the entropy bonus, known as alpha.", 0, above=True)
        target_entropy: float | Literal["auto"] = setting(
            "auto",
            "Entropy that the temperature steers to, summed over the action's dimensions. `auto` is the preset's "
            "`auto_entropy` times their number.",
        )
        auto_entropy: float = constant(-1.0, "Target entropy of each action dimension, with `target_entropy=auto`.")
        pessimism: float = constant(1.0, "At 1 the lower of the two critics counts, and at 0 their mean.", 0, 1)
        trust_until_termination: bool = constant(
            False,
            "Whether the critics' mean counts, whatever `pessimism` is, for as long as no episode has terminated.",
        )
        policy_delay: int = setting(1, "Updates of the critics for each update of the actor.", 1)
        action_scale: float = constant(1.0, "Factor on the actions that the critics see.", 0, 1000, above=True)
        value_bins: int = setting(
            0,
            f"Bins of each critic's histogram of values: at least {FEWEST_BINS}, which needs "
            "`normalize_returns`. At 0 a critic gives one number, which is learnt by its squared error.",
            0,
            1000,
        )
        search_changes: int = constant(
            0, "Changes of reward until which the envs search with strong noise that depends on their state.", 0
        )
        shared_encoder: bool = constant(False, "Whether the actor reads the critics' encoder, which only they train.")
        shift: float = constant(0.0, "Largest random shift of a replayed image, as a share of its side.", 0, 0.5)
        anchor_steps: int = constant(
            0,
            "Env steps for which a fading penalty keeps the actor near its starting policy. It is "
            "set with `init`, since the critics of a cloned policy know nothing yet, and would lead it astray.",
            0,
        )
        sequence: int = setting(16, "Steps in each replayed sequence, with `lstm`.", 1, 10_000)

    config: Config
    anchor: Tensor
    pessimism: Tensor
    has_terminated: Tensor
    fixed_by_weights = ("action_scale", "value_bins", "shared_encoder")
    fine_tuning: ClassVar[Mapping[str, object]] = {"anchor_steps": 50_000, "search_changes": 0}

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
        # The actor and the critics share a memory, and may share an encoder. Only the critics' loss trains those.
        self.shares = bool(policy.state_size) or (config.shared_encoder and not context.networks.config.critic_keys)
        features = policy.feature_size if self.shares else 0
        # Random first values would lead a cloned actor astray, so its critics start near 0, as a histogram does.
        gain = 0.01 if config.value_bins or config.anchor_steps else 1.0
        self.critics = Critics(context, config.action_scale, features, config.value_bins, gain)
        self.targets = context.target(self.critics)
        self.log_temperature = nn.ParameterList([torch.tensor(math.log(config.temperature))])
        shared = [part for part in policy.children() if part is not policy.actor] if self.shares else []
        self.critic_optimizer = context.optimizer(self.critics, *shared)
        self.actor_optimizer = context.optimizer(policy.actor if shared else policy, self.log_temperature)
        self.critic_optimizer.soap_period = self.actor_optimizer.soap_period = SOAP_PERIOD
        self.replay = context.replay()
        is_auto = config.target_entropy == "auto"
        self.target_entropy = config.auto_entropy * context.action_size if is_auto else float(config.target_entropy)
        self._critic_updates = 0
        self.register_buffer("pessimism", torch.tensor(config.pessimism), persistent=False)
        if config.trust_until_termination:
            self.register_buffer("has_terminated", torch.zeros(()))
        if config.search_changes:
            self.search = context.search_until(config.search_changes)
        if config.anchor_steps:
            self.start = context.target(policy)  # With `init`, every target begins as a copy of what is loaded.
            self.register_buffer("anchor", torch.ones(()), persistent=False)

    def is_anchored(self) -> bool:
        return self.context.steps < self.config.anchor_steps

    def learn(self, rollout: Batch) -> Iterator[Stats]:
        yield dict.fromkeys(("q_loss", "q_mean", "policy_loss", "entropy"), math.nan)  # Null until an update is made.
        if self.config.trust_until_termination:
            ends = rollout.discounts == 0 if rollout.present is None else (rollout.discounts == 0) & rollout.present
            self.has_terminated.add_(self.context.average(ends.any().float())).sign_()
            self.pessimism.copy_(self.config.pessimism * self.has_terminated)
        if self.is_anchored():
            self.anchor.fill_(LAST_ANCHOR ** (self.context.steps / self.config.anchor_steps))
        for batch in self.replay.sequences(self.config.sequence) if self.policy.state_size else self.replay.batches():
            stats, errors = self.update(batch)
            self.replay.update_priorities(errors)
            yield stats

    def sample(self, obs: Obs) -> tuple[Tensor, Tensor]:
        return self._sample_from(self.policy.predict(obs)[0])

    def _sample_for(self, obs: Obs, features: Tensor) -> tuple[Tensor, Tensor]:
        return self._sample_from(self.policy.outputs(features, obs)) if self.shares else self.sample(obs)

    def _sample_from(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        actions, log_probs = self.policy.distribution.sample(outputs)
        assert log_probs is not None
        return actions, log_probs

    def _encoded(self, obs: Obs, critics: Critics) -> Tensor:
        """Return the critics' features of replayed observations. A shared encoder has no target, as in DrQ-v2."""
        encoder = self.policy.encoder if self.shares else critics.encoder
        with encoder.shifting(self.config.shift):
            return encoder(obs)

    @torch.no_grad()
    def target_values(self, features: Tensor, actions: Tensor, log_probs: Tensor) -> Tensor:
        """Return the [N] soft values that the critics' targets bootstrap from. A subclass may replace it.

        Args:
            features: The [N, features] of the next observations, for the target critics in `self.targets`.
            actions: The [N, K] raw actions that the policy has sampled there.
            log_probs: Their [N] log-probabilities.
        """
        q, temperature = self.targets(features, actions), self.log_temperature[0].exp()
        return soft_values(q, log_probs, temperature, self.pessimism)

    def critic_loss(self, features: Tensor, actions: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return both critics' [2, N] losses, and their [2, N] values. A subclass may replace it.

        Args:
            features: The [N, features] of the observations, for `self.critics`.
            actions: The [N, K] raw actions that were taken.
            targets: The [N] discounted rewards plus the discounted `target_values`.
        """
        if self.config.value_bins and (histogram := self.critics.histogram):
            logits = self.critics.outputs(features, actions)
            return histogram.loss(logits, targets), histogram.mean(logits)
        q = self.critics(features, actions)
        return (q - targets).square(), q

    def policy_loss(self, q: Tensor, log_probs: Tensor, temperature: Tensor) -> Tensor:
        """Return the actor's [N] losses. A subclass may replace it.

        Args:
            q: Both critics' [2, N] values of newly sampled actions, with gradients through those actions.
            log_probs: The actions' [N] log-probabilities.
            temperature: The present weight of the entropy bonus.
        """
        return -soft_values(q, log_probs, temperature, self.pessimism)

    def temperature_loss(self, entropy: Tensor) -> Tensor:
        """Return the loss that steers the entropy towards `target_entropy`. A subclass may replace it.

        Args:
            entropy: The policy's mean entropy on the batch, summed over the action's dimensions.
        """
        return self.log_temperature[0] * (entropy - self.target_entropy)

    def update(self, batch: Transitions | Sequences) -> tuple[Stats, Tensor]:
        """Return the scalars of one update, and the size of each transition's larger error."""
        actors_turn = self._critic_updates % self.config.policy_delay == 0
        self._critic_updates += 1
        return self._update(batch, actors_turn)

    @fused(SoftUpdate, SoftUpdate.parts)
    def _update(self, batch: Transitions | Sequences, actors_turn: bool) -> tuple[Stats, Tensor]:
        stats, errors, features = self._update_critics(batch)
        return stats | self._update_actor(batch, features, self.is_anchored()) if actors_turn else stats, errors

    @captured
    def _update_critics(self, batch: Transitions | Sequences) -> tuple[Stats, Tensor, Tensor]:
        if isinstance(batch, Sequences):
            features = batch.features(self.policy)
            with torch.no_grad():
                targets = batch.targets(self.target_values(features, *self._sample_for(batch.obs, features)))
        else:
            features = self._encoded(batch.obs, self.critics)
            with torch.no_grad():
                following = self._encoded(batch.next_obs, self.targets.module)
                ahead = self.target_values(following, *self._sample_for(batch.next_obs, following))
                targets = torch.addcmul(batch.rewards, batch.discounts, ahead)
        actions, targets, weights = batch.actions.flatten(0, -2), targets.flatten(), batch.weights.flatten()
        losses, q = self.critic_loss(features, actions, targets)
        norm = self.critic_optimizer.step((weights * losses).mean())
        self.targets.update(self.config.tau)
        q = q.detach()
        q_loss = (weights * (q - targets).square()).mean()
        stats: Stats = {"q_loss": q_loss, "q_mean": batch.mean(q.mean(0)), "grad_norm": norm}
        return stats, (q - targets).abs().amax(0), features.detach()

    @captured
    def _update_actor(self, batch: Transitions | Sequences, features: Tensor, is_anchored: bool) -> Stats:
        temperature = self.log_temperature[0].detach().exp()
        actions, log_probs = self._sample_for(batch.obs, features)
        policy_loss = batch.mean(self.policy_loss(self.critics(features, actions), log_probs, temperature))
        if is_anchored:
            start = self.start.module
            seen = batch.features(start) if isinstance(batch, Sequences) else start.features(batch.obs)[0]
            distances = (actions - start.distribution.mode(start.outputs(seen, batch.obs))).square().sum(1)
            policy_loss = policy_loss + self.anchor * batch.mean(distances)
        entropy = -batch.mean(log_probs.detach())
        self.actor_optimizer.step(policy_loss + self.temperature_loss(entropy))
        return {"policy_loss": policy_loss, "entropy": entropy, "temperature": temperature}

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
        "continuous": FOR_THE_CLOCK,
        "continuous/small": {**FEWER_UPDATES, "hidden": (64, 64), "replay_start": 1_000},
        "grid": {"replay_size": 100_000, "replay_ratio": 64.0},
        "image": {
            **FOR_THE_CLOCK,
            **FEWER_UPDATES,
            "shared_encoder": True,
            "shift": 0.04,
            "image_features": 64,
            "pixel_floor": 1.0,
            "replay_size": 100_000,
            "batch_size": 64,
        },
    }
