"""DQN (Mnih et al. 2015), with double Q-learning, a duelling head, n-step returns and prioritised replay."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from asyncrl.algos.algorithm import Presets, Stats, captured
from asyncrl.algos.batch import Batch
from asyncrl.algos.context import Context
from asyncrl.algos.device_replay import Transitions
from asyncrl.algos.value_based import ValueBased, taken
from asyncrl.core.fields import setting

IMAGE = {"batch_size": 64, "epsilon_steps": 10_000, "target_steps": 1_000}
GAME = {"epsilon_steps": 100_000, "target_steps": 8_000, "replay_size": 1_000_000, "replay_start": 10_000}


def next_values(frozen: Tensor, online: Tensor | None) -> Tensor:
    """[N], from the target network's Q-values. Double DQN lets the `online` network choose the action."""
    return frozen.amax(1) if online is None else taken(frozen, online.argmax(1, keepdim=True))


class DQN(ValueBased):
    """Learns from a replay memory, at a set ratio of samples to env steps."""

    @dataclass(frozen=True)
    class Config(ValueBased.Config):
        target_steps: int = setting(2_000, "env steps between copies to the target network", 1)
        double: bool = setting(True, "the online network chooses the action that the target network values")
        dueling: bool = setting(True, "separate heads for the value and the advantages")

    config: Config
    recurrent = False
    presets: ClassVar[Presets] = {
        "all": {"optimizer": "adam", "replay_ratio": 4.0, "epsilon": (0.01,)},
        "vector": {
            "rollout": 16,
            "lr": 1e-3,
            "epsilon_steps": 20_000,
            "target_steps": 400,
            "n_step": 8,
            "replay_size": 30_000,
        },
        "grid": IMAGE,
        "image": IMAGE,
        "atari": {**GAME, "batch_size": 64},
        "atari-large": {**GAME, "num_envs": 64, "batch_size": 256},
        "paper": {"optimizer": "rmsprop", "target_steps": 10_000},
    }

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__(config, context, "dueling" if config.dueling else "q")
        self.target = context.target(self.policy)
        self.replay = context.replay()

    def learn(self, rollout: Batch) -> Iterator[Stats]:
        if self.context.every(self.config.target_steps):
            self.target.update()
        yield {"epsilon": self.anneal(), "q_loss": math.nan, "q_mean": math.nan}  # null until `replay_start`
        for batch in self.replay.batches():
            stats, errors = self.update(batch)
            self.replay.update_priorities(errors)
            yield stats

    @captured
    def update(self, batch: Transitions) -> tuple[Stats, Tensor]:
        with torch.no_grad():
            frozen = self.target.module.predict(batch.next_obs)[0]
            online = self.policy.predict(batch.next_obs)[0] if self.config.double else None
            targets = torch.addcmul(batch.rewards, batch.discounts, next_values(frozen, online))
        q = taken(self.policy.predict(batch.obs)[0], batch.actions)
        loss = (batch.weights * functional.huber_loss(q, targets, reduction="none")).mean()
        return self.step(loss, len(q), q.detach().mean()), (q.detach() - targets).abs()
