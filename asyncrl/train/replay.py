"""DQN: rollouts go into a replay memory, and updates come out of it at a set ratio."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncrl.algos.qlearning import dqn_loss, next_values, q_values
from asyncrl.core.host import readable_size
from asyncrl.core.replay import ReplayMemory
from asyncrl.sampler.collect import Rollout
from asyncrl.train.device import cuda_place
from asyncrl.train.learner import QLearner


class DQNLearner(QLearner):
    def open_memory(self, obs: list[np.ndarray], stack: int) -> None:
        """`obs` holds a [rows, ...] array for each leaf."""
        s = self.s
        fields = {str(index): (x.shape[1:], x.dtype) for index, x in enumerate(obs)}
        self.memory = ReplayMemory(
            s.replay_size,
            obs=fields if len(fields) > 1 else fields["0"],
            action=((1,), "int64"),
            streams=s.num_envs,
            stack=stack,
            n_step=s.n_step,
            gamma=s.gamma,
            alpha=s.priority_alpha,
            seed=int(self.rng.integers(2**63)),
        )
        if self.index == 0:
            print(f"replay memory: {s.replay_size:,} transitions, {readable_size(self.memory.nbytes)}", file=sys.stderr)
        self.start = self.agent.steps + max(s.replay_start, (s.n_step + 1) * s.num_envs * self.team.size)
        self.sampled = 0
        self.errors: list[tuple[np.ndarray, Tensor]] = []
        self.targets = self.device.capture(self._targets) if s.target_device == "auto" else self._targets

    def target_place(self) -> torch.device:
        name = self.s.target_device
        return self.device.place if name == "auto" else torch.device("cpu") if name == "cpu" else cuda_place(name)

    def remember(self, rollout: Rollout) -> None:
        leaves = zip(rollout.obs, rollout.last_obs, rollout.final_obs, strict=True)
        following = []
        for obs, last, final in leaves:
            following.append(np.concatenate([obs[1:], last[None]]))
            following[-1][rollout.truncated] = final
        for t, columns in enumerate(zip(rollout.extras["choice"], rollout.rewards, strict=True)):
            before, after = ({str(i): x[t] for i, x in enumerate(xs)} for xs in (rollout.obs, following))
            pair = (before, after) if len(before) > 1 else (before["0"], after["0"])
            self.memory.add(pair[0], *columns, pair[1], rollout.terminated[t], rollout.truncated[t])

    @torch.no_grad()
    def _targets(self, obs: list[Tensor], mask: Tensor | None, rewards: Tensor, discounts: Tensor) -> Tensor:
        place = self.target.weights.device
        frozen = q_values(self.target.policy, [x.to(place) for x in obs], mask if mask is None else mask.to(place))
        online = q_values(self.policy, obs, mask) if self.s.double else None
        return rewards * self.policy.reward_scale + discounts * next_values(frozen.to(rewards.device), online)

    def loss(self, *args: Any) -> Any:
        return dqn_loss(self.policy, *args)

    def take(self, rollout: Rollout) -> None:
        super().take(rollout)
        for index, errors in self.errors:  # a rollout late, so that no update waits for a download
            self.memory.update_priorities(index, self.device.download(errors))
        self.errors.clear()

    def learn(self, rollout: Rollout) -> Iterator[float]:
        s, upload = self.s, self.device.upload
        self.remember(rollout)
        steps = (self.agent.steps - self.start) / self.team.size
        owed = int((steps * s.replay_ratio - self.sampled) / s.batch_size)
        beta = s.priority_beta + (1 - s.priority_beta) * min(self.agent.steps / s.steps, 1)
        for done in range(1, owed + 1):
            batch = self.memory.sample(s.batch_size, beta=beta, timeout=0)
            before, after = (
                self.tensors(list(obs.values()) if isinstance(obs, dict) else [obs])
                for obs in (batch["obs"], batch["next_obs"])
            )
            targets = self.targets(*after, upload(batch["reward"]), upload(batch["discount"]))
            (errors,) = self.update(*before, upload(batch["action"]), targets, upload(batch["weight"]))
            if s.priority_alpha:
                self.errors.append((batch["index"], errors))
            self.sampled += s.batch_size
            if done == owed:
                self.gauges["replay_ratio"] = self.sampled / steps
            yield done / owed

    def close(self) -> None:
        super().close()
        if hasattr(self, "memory"):
            self.memory.close()
