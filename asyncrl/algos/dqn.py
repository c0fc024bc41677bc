"""DQN (Mnih et al. 2015), with double Q-learning, a duelling head, n-step returns and prioritised replay."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from asyncrl.algos.algorithm import captured
from asyncrl.algos.value_based import ValueBased, q_values, taken
from asyncrl.learning.batch import Batch
from asyncrl.learning.context import Context
from asyncrl.learning.draws import Sequences, Transitions
from asyncrl.learning.stats import Stats
from asyncrl.settings.fields import setting
from asyncrl.settings.presets import Presets

IMAGE = {"batch_size": 64, "epsilon_steps": 10_000, "target_steps": 1_000}
ONSET = 10  # Advantage learning sets in over this many times `epsilon_steps`, since the first gaps are mostly noise.


def next_values(frozen: Tensor, online: Tensor | None) -> Tensor:
    """Return the target network's values. Double DQN lets the `online` network choose the action."""
    return frozen.amax(-1) if online is None else taken(frozen, online.argmax(-1, keepdim=True))


class DQN(ValueBased):
    """DQN learns from a replay memory, at a set ratio of sampled transitions to env steps."""

    @dataclass(frozen=True)
    class Config(ValueBased.Config):
        target_steps: int = setting(2_000, "Env steps between two renewals of the target network.", 1)
        double: bool = setting(True, "Double DQN: the online network chooses the action that the target values.")
        dueling: bool = setting(True, "Use separate heads for the value and the advantages.")
        advantage_learning: float = setting(
            0.0,
            "Share of its gap to the best action by which an action's target is lowered, which widens the gaps. "
            f"It rises from 0 over {ONSET} times `epsilon_steps`.",
            0,
            0.99,
        )
        sequence: int = setting(16, "Steps in each replayed sequence, with `lstm`.", 1, 10_000)

    config: Config
    widening: Tensor
    fixed_by_weights = ("dueling",)

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__(config, context, "dueling" if config.dueling else "q")
        self.target = context.target(self.policy)
        self.replay = context.replay()
        self.register_buffer("widening", torch.zeros(()), persistent=False)

    def learn(self, rollout: Batch) -> Iterator[Stats]:
        if self.context.every(self.config.target_steps):
            self.target.update()
        onset = min(self.context.steps / (ONSET * self.config.epsilon_steps), 1)
        self.widening.fill_(onset * self.config.advantage_learning)
        yield {"epsilon": self.anneal(), "q_loss": math.nan, "q_mean": math.nan}  # Null until an update is made.
        for batch in self.replay.sequences(self.config.sequence) if self.policy.state_size else self.replay.batches():
            stats, errors = self.update(batch)
            self.replay.update_priorities(errors)
            yield stats

    @captured
    def update(self, batch: Transitions | Sequences) -> tuple[Stats, Tensor]:
        all_q, targets = self._of_sequences(batch) if isinstance(batch, Sequences) else self._of_transitions(batch)
        q = taken(all_q, batch.actions)
        if self.config.advantage_learning:  # Baird's operator, as in Bellemare et al. 2016.
            targets = targets - self.widening * (all_q.amax(-1) - q).detach()
        loss = (batch.weights * functional.huber_loss(q, targets, reduction="none")).mean()
        q = q.detach()
        return self.step(loss, q.numel(), batch.mean(q)), (q - targets).abs()

    def _of_transitions(self, batch: Transitions) -> tuple[Tensor, Tensor]:
        """Return the Q-values of all the actions, and the targets of those that were taken."""
        with torch.no_grad():
            frozen = self.target.module.predict(batch.next_obs)[0]
            online = self.policy.predict(batch.next_obs)[0] if self.config.double else None
            targets = torch.addcmul(batch.rewards, batch.discounts, next_values(frozen, online))
        return self.policy.predict(batch.obs)[0], targets

    def _of_sequences(self, batch: Sequences) -> tuple[Tensor, Tensor]:
        """Both networks' LSTMs start from the state that acted, as in R2D2 (Kapturowski et al. 2019)."""
        q = q_values(self.policy, batch)
        with torch.no_grad():
            targets = batch.targets(next_values(q_values(self.target.module, batch), q if self.config.double else None))
        return q, targets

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
        "atari": {
            "frame_size": 45,  # The convolutions would pad a frame of 40 to this size, so it costs no more.
            "image_features": 256,
            "hidden": (64,),
            "activation": "tanh",  # Advantages are mostly noise at first, which would kill half of a ReLU head's units.
            "num_envs": 16,
            "rollout": 8,
            "lr": 1.5e-3,
            "lr_decay": 200_000,
            "weight_decay": 0.1,
            "epsilon": (0.002,),
            "epsilon_steps": 30_000,
            "target_steps": 1_000,
            "double": False,  # It would add a quarter to the cost of an update.
            "replay_size": 500_000,
            "replay_start": 3_000,
            "batch_size": 64,
            "n_step": 5,
            "gamma": 0.98,
            "advantage_learning": 0.9,
            "priority_alpha": 0.6,
        },
        "atari-large": {
            "num_envs": 64,
            "epsilon_steps": 100_000,
            "target_steps": 8_000,
            "replay_size": 1_000_000,
            "replay_start": 10_000,
            "batch_size": 256,
        },
        "paper": {"optimizer": "rmsprop", "target_steps": 10_000},
    }
