"""Proximal policy optimization (Schulman et al. 2017), with the decoupled objective of Hilton et al. 2021.

`actor_critic.py` adds up the loss, `learning/rewards.py` prepares the rewards, and `learning/returns.py` has the
recursion behind GAE and V-trace. On a CPU, `fused.py` makes the same update sooner.
"""

import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, cast

import torch
from torch import Tensor, nn

from asyncrl.algos.actor_critic import ActorCritic, approx_kl
from asyncrl.algos.algorithm import captured
from asyncrl.algos.ppo.fused import Surrogate
from asyncrl.algos.ppo.libraries import LIBRARY_PRESETS, SB3_BATCH_SIZE
from asyncrl.algos.twins import fused
from asyncrl.learning.batch import Batch, standardized, total_size
from asyncrl.learning.context import Context
from asyncrl.learning.returns import lambda_returns
from asyncrl.learning.stats import Stats
from asyncrl.nets.distributions import FLOOR_WEIGHT
from asyncrl.nets.layers import MLP
from asyncrl.settings.fields import constant, setting
from asyncrl.settings.presets import Presets
from asyncrl.settings.schedules import schedule_of

FLOOR_STEPS = 1_000_000  # `action_floor` is gone by then, since stray actions hold a skilled player back.


class PPO(ActorCritic):
    """PPO learns from one rollout while the next is collected, so its data comes from slightly older weights.

    The ratio is therefore taken against the proximal policy (the weights at the start of this rollout's updates), and
    not against the behaviour policy that acted. V-trace corrects for the gap between those two.
    """

    @dataclass(frozen=True)
    class Config(ActorCritic.Config):
        epochs: int = setting(4, "Passes over each rollout.", 1, 1000)
        minibatches: int = setting(4, "Updates in each epoch.", 1, 10_000)
        clip: float = setting(
            0.2, "Distance from 1 at which the probability ratio is clipped, or a schedule of it.", 0, above=True
        )
        clip_schedule: tuple[float, ...] = schedule_of("clip")
        action_floor: float = setting(
            0.0,
            "A penalty keeps each legal discrete action at least this likely, as a share of its probability under a "
            "uniform policy, so that it is still tried. The floor falls to 0 over the run, or over its first "
            f"{FLOOR_STEPS:,} steps. Above 0, the critic also starts at 0, so that the policy does not chase its noise "
            "before the first reward comes.",
            0,
            1,
        )
        target_kl: float | None = setting(
            None,
            "Threshold for early stopping: a rollout's remaining updates are skipped once `approx_kl` exceeds "
            "1.5 × `target_kl`. On CUDA it costs one synchronisation for each update.",
            0,
            above=True,
        )
        critic_first: int = constant(
            0,
            "Env steps, up to a fifth of the run, for which only the critic learns. It is set with `init`, since the "
            "critic of a cloned policy knows nothing yet, and would lead it astray.",
            0,
        )
        clip_value: float = setting(0.0, "Limit on a value's change in the value loss. 0 turns it off.", 0)
        conventions: Literal["asyncrl", "cleanrl", "sb3"] = setting(
            "asyncrl",
            "With `cleanrl` or `sb3`, Box actions, time limits, reward scaling and value clipping are that library's.",
        )

    fixed_by_weights = ("conventions",)
    fine_tuning: ClassVar[Mapping[str, object]] = {"critic_first": 20_000}
    config: Config
    floor: Tensor

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__(config, context)
        self.register_buffer("floor", torch.tensor(config.action_floor), persistent=False)
        if config.action_floor and isinstance(self.policy.critic, MLP):
            torch.nn.init.zeros_(cast(Tensor, self.policy.critic[-1].weight))
        if config.conventions != "asyncrl":
            self.policy.decoder.only_clip()
            self.policy.reward_normalizer.about_mean = True
            context.rewards.restarts = "gymnasium" if config.conventions == "cleanrl" else "episode"
        # In training mode, dropout and a BatchNorm would give other probabilities at every pass with the same weights.
        self.policy.eval()
        if any("Dropout" in type(module).__name__ for module in self.policy.modules()):
            warnings.warn("PPO turns the model's dropout off, since it would move the ratios from 1", stacklevel=2)

    def learn(self, rollout: Batch) -> Iterator[Stats]:
        config = self.config
        held = self._held_weights() if config.critic_first else []
        self.policy.encoder.track(rollout.obs)

        # The rewards arrive clipped and normalised. A step that a time limit cut also earns gamma × V(final obs).
        batch, last_values = rollout.bootstrap(self.values)
        if config.conventions == "cleanrl":  # It takes a time limit for a termination.
            batch = batch._replace(rewards=rollout.rewards)
        extras, stats = self.prepare(batch, last_values)
        batch = batch._replace(extras=batch.extras | extras)

        if config.action_floor:
            progress = self.context.steps / min(self.context.total_steps, FLOOR_STEPS)
            self.floor.fill_(config.action_floor * max(1 - progress, 0))
        minibatches = (index for _ in range(config.epochs) for index in self.shuffle(batch))
        for index in minibatches:
            stats |= self.update(batch, index)
            for weight, before in held:
                weight.copy_(before)
            yield stats
            if config.target_kl and self.context.average(torch.as_tensor(stats["approx_kl"])) > 1.5 * config.target_kl:
                break
            stats = {}

    def _held_weights(self) -> list[tuple[Tensor, Tensor]]:
        """Return all but the critic's weights, each with a copy, for as long as only the critic is to learn."""
        context, critic = self.context, set(cast(nn.Module, self.policy.critic).parameters())
        if not critic or context.steps > min(self.config.critic_first, context.total_steps // 5):
            return []
        return [(x.detach(), x.detach().clone()) for x in self.optimizer.parameters() if x not in critic]

    @captured
    @torch.no_grad()
    def prepare(self, batch: Batch, last_values: Tensor) -> tuple[dict[str, Tensor], Stats]:
        """Compute what stays fixed through the epochs: the proximal log-probabilities, targets and advantages."""
        if self.context.exactly_on_policy:  # The behaviour policy is the proximal one, so only the critic runs.
            log_probs = batch.extras["log_probs"]
            values = self.policy.values(batch.features(self.policy)).view_as(log_probs)
        else:
            log_probs, values, _, _ = self.evaluate(batch)
        targets, advantages, stats = self.targets(batch, values, last_values, log_probs - batch.extras["log_probs"])
        extras = {"prox_log_probs": log_probs, "targets": targets, "advantages": advantages}
        return extras | {"prox_values": values} if self.config.clip_value else extras, stats

    @torch.no_grad()
    def targets(self, batch: Batch, values: Tensor, last: Tensor, log_ratios: Tensor) -> tuple[Tensor, Tensor, Stats]:
        """Return the value targets and the GAE(λ) advantages. V-trace's weight `rho` is 1 if the policy has no lag."""
        rho = log_ratios.clamp(max=0).exp()
        lam = self.config.lam
        targets, advantages = lambda_returns(batch.rewards, batch.discounts, values, last, lam, batch.present, rho, rho)
        if self.config.normalize_advantages is True:  # It comes before `rho`, or the baseline would vary by action.
            advantages = standardized(batch, advantages)
        return targets, rho * advantages, self._diagnostics(batch, values, targets)

    @captured
    def shuffle(self, batch: Batch) -> tuple[Tensor, ...]:
        return batch.shuffle(self.config.minibatches)

    @fused(Surrogate, Surrogate.parts)
    @captured
    def update(self, batch: Batch, index: Tensor) -> Stats:
        batch = batch.select(index)
        log_probs, values, entropies, outputs = self.evaluate(batch)
        log_ratios = (log_probs - batch.extras["prox_log_probs"]).clamp(max=20)  # The clamp keeps exp finite.
        ratios = log_ratios.exp()
        policy_losses = self.policy_loss(ratios, self._advantages(batch))
        stats = self.step(batch, policy_losses, self._value_errors(batch, values), entropies, outputs)
        stats["approx_kl"] = approx_kl(batch, log_ratios.detach())
        stats["clip_fraction"] = batch.mean(((ratios.detach() - 1).abs() > self.config.clip).float())
        return stats

    def _advantages(self, batch: Batch) -> Tensor:
        advantages = batch.extras["advantages"]
        if self.config.normalize_advantages != "minibatch":
            return advantages
        # The libraries that do this divide by the sample's standard deviation, which has n - 1.
        return standardized(batch, advantages) * (1 - 1 / total_size(batch)) ** 0.5

    def _value_errors(self, batch: Batch, values: Tensor) -> Tensor:
        """With `clip_value`, the larger of the plain and the clipped error counts. In SB3 the clipped one does."""
        errors, limit = values - batch.extras["targets"], self.config.clip_value
        if not limit:
            return errors
        before = batch.extras["prox_values"]
        clipped = before + (values - before).clamp(-limit, limit) - batch.extras["targets"]
        return clipped if self.config.conventions == "sb3" else clipped.where(clipped.abs() > errors.abs(), errors)

    def policy_loss(self, ratios: Tensor, advantages: Tensor) -> Tensor:
        """Return each step's clipped surrogate loss. A subclass may replace it.

        Args:
            ratios: Each action's probability now, over its probability under the proximal policy.
            advantages: The GAE advantages, in the same shape.
        """
        clipped = ratios.clamp(1 - self.config.clip, 1 + self.config.clip)
        return -torch.minimum(ratios * advantages, clipped * advantages)

    def penalties(self, batch: Batch, outputs: Tensor) -> list[Tensor]:
        terms = super().penalties(batch, outputs) if self.config.conventions == "asyncrl" else []
        distribution = self.policy.distribution
        if self.config.action_floor and isinstance(short := distribution.shortfall(outputs, self.floor), Tensor):
            terms.append(FLOOR_WEIGHT * batch.mean(short))
        return terms

    def departures(self, settings: Mapping[str, Any]) -> list[str]:
        switches = {
            "lag with V-trace (on_policy=false)": not settings["on_policy"],
            "a floor under rare actions and a critic that starts at 0 (action_floor)": self.config.action_floor,
            "SOAP (optimizer)": settings["optimizer"] == "soap",
            "weight decay (weight_decay)": settings["weight_decay"],
            "scaled actions and a bound penalty (conventions)": self.gaussians and self.config.conventions == "asyncrl",
        }
        return [name for name, on in switches.items() if on]

    @classmethod
    def _preset_exceptions(cls, chosen: Mapping[str, Any]) -> dict[str, Any]:
        """Stable-Baselines3 keeps a minibatch's size, however large the rollout is."""
        if chosen.get("preset") != "sb3":
            return {}
        return {"minibatches": min(math.ceil(chosen["num_envs"] * chosen["rollout"] / SB3_BATCH_SIZE), 10_000)}

    presets: ClassVar[Presets] = {
        **LIBRARY_PRESETS,
        "all": {"optimizer": "adam", "normalize_advantages": True, "num_envs": 16, "rollout": 32},
        "vector": {"num_envs": 32, "lam": 0.95, "entropy_weight": 0.01, "action_floor": 0.1},
        "vector/batched": {"num_envs": 128, "epochs": 2, "lr": 5e-3},
        "vector/pool": {
            "optimizer": "soap",
            "weight_decay": 0.1,
            "lr": 3e-3,
            "lr_decay": True,  # At a steady rate, play circles round a mixed equilibrium and never settles on it.
            "on_policy": True,  # Lag and large steps widen those circles.
            "gamma": 0.998,  # A late win is worth nearly as much as an early one.
            "clip": 0.1,
            "rollout": 64,
            "hidden": (256, 256),
            "activation": "relu",
            "epochs": 2,
            "lam": 0.6,
            "entropy_weight": 0.25,  # With much less, both sides keep to a few lines of play and forget the rest.
        },
        "continuous": {
            "optimizer": "soap",
            "weight_decay": 0.1,  # Without it, the weights of inputs that are only noise wander and shake the actions.
            "lr_decay": True,
            "rollout": 128,
            "hidden": (128, 128),
            "action_std": "auto",
            "epochs": 5,
            "lr": 1.5e-3,
            "lam": 0.95,
        },
        "grid": {
            "optimizer": "soap",
            "weight_decay": 0.1,
            "lr_decay": True,
            "num_envs": 32,
            "rollout": 64,
            "pixel_floor": 2.0,  # A cell that first changes late in a game must not drown the others when it does.
            "epochs": 2,
            "lr": 3e-3,
            "entropy_weight": 0.03,
            "action_floor": 0.1,
        },
        "image": {"epochs": 2},
        "atari": {"epochs": 2},
        "atari-large": {"num_envs": 128, "minibatches": 8, "epochs": 3, "lr": 5e-4},
        "paper": {"optimizer": "rmsprop", "normalize_advantages": False, "num_envs": 1, "rollout": 5},
    }
