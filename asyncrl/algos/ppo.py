"""Proximal policy optimization (Schulman et al. 2017), with the decoupled objective of Hilton et al. 2021."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from asyncrl.algos.actor_critic import ActorCritic, approx_kl
from asyncrl.algos.algorithm import Presets, Stats, captured
from asyncrl.algos.batch import Batch
from asyncrl.algos.context import Context
from asyncrl.core.fields import setting

SOAP = {"optimizer": "soap", "weight_decay": 0.1, "lr_decay": True}


def clipped_loss(ratios: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """For each step: a ratio gains nothing by moving more than `clip` from 1."""
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages)


class PPO(ActorCritic):
    """It learns from one rollout while the next is collected, so its data comes from older weights. V-trace corrects
    for that, and the clip is about the weights that learning starts from, so lag does not use up the trust region."""

    @dataclass(frozen=True)
    class Config(ActorCritic.Config):
        epochs: int = setting(4, "passes over a rollout", 1, 1000)
        minibatches: int = setting(4, "updates in each pass", 1, 10_000)
        clip: float = setting(0.2, "how far from 1 a probability ratio may gain", 0, above=True)
        steer_kl: float = setting(0.0, "above 0, lowers the learning rate while `approx_kl` is above this", 0)
        target_kl: float | None = setting(
            None, "leaves a rollout once `approx_kl` passes 1.5 times this. A GPU is waited for", 0, above=True
        )

    config: Config
    presets: ClassVar[Presets] = {
        "all": {"optimizer": "adam", "normalize_advantages": True, "num_envs": 16, "rollout": 32, "steer_kl": 0.02},
        "vector": {"num_envs": 32, "gamma": 0.998, "horizon": 2.0, "lam": 0.95, "entropy_weight": 0.01},
        # With ReLU and half the rollout, a walker mostly settles for a hop; with γ = 0.995 and less noise, a hopper
        # often just stands. With no decay, the weights of inputs that are only noise wander, and shake the actions.
        "continuous": {
            **SOAP,
            "rollout": 128,
            "hidden": (128, 128),
            "action_std": 0.6,
            "epochs": 5,
            "minibatches": 8,
            "horizon": 2.0,
            "lam": 0.95,
        },
        # A board's cells that change late in a game must not drown the rest when they first do: hence the floor.
        "grid": {
            **SOAP,
            "num_envs": 32,
            "rollout": 64,
            "pixel_floor": 2.0,
            "epochs": 2,
            "lr": 3e-3,
            "horizon": 2.0,
            "entropy_weight": 0.03,
        },
        "image": {"epochs": 2},
        "atari": {"epochs": 2},
        "atari-large": {"num_envs": 128, "minibatches": 8, "epochs": 3, "lr": 5e-4},
        "paper": {"optimizer": "rmsprop", "normalize_advantages": False, "num_envs": 1, "rollout": 5, "steer_kl": 0},
    }

    lr_scale: Tensor

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__(config, context)
        self.register_buffer("lr_scale", torch.ones(()))
        # In training mode, dropout and a BatchNorm would give other probabilities at every pass with the same weights.
        self.policy.eval()
        if any("Dropout" in type(module).__name__ for module in self.policy.modules()):
            warnings.warn("PPO turns the model's dropout off, since it would move the ratios from 1", stacklevel=2)

    def learn(self, rollout: Batch) -> Iterator[Stats]:
        config = self.config
        self.policy.encoder.track(rollout.obs)
        batch, last_values = rollout.bootstrap(self.values)
        extras, stats = self.prepare(batch, last_values)
        batch = batch._replace(extras=batch.extras | extras)
        if config.steer_kl:
            stats["lr"] = self.optimizer.lr.mul_(self.lr_scale).clone()
        kls = []
        for index in (index for _ in range(config.epochs) for index in self.shuffle(batch)):
            stats |= self.update(batch, index)
            kls.append(torch.as_tensor(stats["approx_kl"]))
            yield stats
            if config.target_kl and self.context.average(kls[-1]) > 1.5 * config.target_kl:
                break
            stats = {}
        if config.steer_kl:  # the KL goes as the square of the rate
            change = (config.steer_kl / self.context.average(torch.stack(kls).mean()).clamp(min=1e-9)).sqrt()
            self.lr_scale.mul_(change.clamp(0.7, 1.2)).clamp_(0.01, 1)

    @captured
    @torch.no_grad()
    def prepare(self, batch: Batch, last_values: Tensor) -> tuple[dict[str, Tensor], Stats]:
        log_probs, values, _, _ = self.evaluate(batch)
        targets, advantages, stats = self.targets(batch, values, last_values, log_probs - batch.extras["log_probs"])
        return {"prox_log_probs": log_probs, "targets": targets, "advantages": advantages}, stats

    @captured
    def shuffle(self, batch: Batch) -> tuple[Tensor, ...]:
        return batch.shuffle(self.config.minibatches)

    @captured
    def update(self, batch: Batch, index: Tensor) -> Stats:
        batch = batch.select(index)
        log_probs, values, entropies, outputs = self.evaluate(batch)
        log_ratios = (log_probs - batch.extras["prox_log_probs"]).clamp(max=20)  # so that exp stays finite
        ratios = log_ratios.exp()
        losses = self.policy_loss(ratios, batch.extras["advantages"])
        stats = self.step(batch, losses, values - batch.extras["targets"], entropies, outputs)
        stats["approx_kl"] = approx_kl(batch, log_ratios.detach())
        stats["clip_fraction"] = batch.mean(((ratios.detach() - 1).abs() > self.config.clip).float())
        return stats

    def policy_loss(self, ratios: Tensor, advantages: Tensor) -> Tensor:
        """Each step's loss. A subclass may replace it.

        Args:
            ratios: of the action's probability now to that when learning from this rollout began.
            advantages: of the same shape.
        """
        return clipped_loss(ratios, advantages, self.config.clip)
