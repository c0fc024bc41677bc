"""From rollouts to updates. The base class is A3C and IMPALA; Hogwild and the trainer use the same learners."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncrl.algos.actor_critic import actor_critic_loss, ppo_loss, ppo_targets
from asyncrl.algos.batch import Batch, Steps, select
from asyncrl.algos.distributions import epsilon_greedy
from asyncrl.algos.qlearning import q_loss, q_values
from asyncrl.algos.returns import fold_truncations
from asyncrl.sampler.collect import Rollout
from asyncrl.train.actor import Actor, cpu_forward
from asyncrl.train.agent import Agent, Replica, model_buffers
from asyncrl.train.device import Device
from asyncrl.train.settings import Settings
from asyncrl.train.staged import StagedForward, StagedOptimizer
from asyncrl.train.team import Team

LARGE_OBSERVATION = 1024  # above this many values, a rollout's last step alone feeds the normaliser


class Learner:
    """`index` numbers the learners of a run: Hogwild's workers, or the ranks."""

    def __init__(self, agent: Agent, s: Settings, device: Device, team: Team, index: int, seed: int) -> None:
        self.agent, self.s, self.device, self.team, self.index = agent, s, device, team, index
        self.rng = np.random.default_rng(seed)
        self.replica = Replica(agent.current_policy(), device.place, native=not device.staged)
        self.policy = self.replica.policy
        self.staged = StagedOptimizer(agent, self.replica, device, s.max_norm) if device.staged else None
        self.forward: Any = (
            StagedForward(self.replica, device, s.rollout, s.num_envs) if device.staged else cpu_forward(self.policy)
        )
        self.actor = Actor(self.policy, self.forward, s.num_envs, self.rng)
        self.version = self.actor.version = agent.optimizer.updates
        self.returns = np.zeros(s.num_envs)  # each env's discounted sum of rewards so far
        self.gauges: dict[str, float] = {}
        self.gradient = device.capture(self._gradient)

    # What an algorithm replaces.

    def loss(self, *args: Any) -> Any:
        """A mean loss, or a tuple that starts with one."""
        s = self.s
        return actor_critic_loss(
            self.policy,
            args[0],
            off_policy=s.algo == "impala",
            lam=s.lam,
            value_weight=s.value_weight,
            entropy_weight=s.entropy_weight,
            normalize_advantages=s.normalize_advantages,
        )

    def values(self, obs: list[Tensor], mask: Tensor | None, state: Tensor | None) -> Tensor:
        """What a return is bootstrapped from."""
        return self.policy.state_values(self.policy.features(obs, state)[0])

    def learn(self, rollout: Rollout) -> Iterator[float]:
        """Yields the share of its work that is done, after each update, so that the caller can act in between."""
        self.update(self.batch(rollout))
        self.measure_lag(rollout)
        yield 1.0

    # What they share.

    def take(self, rollout: Rollout) -> None:
        """Counts a finished rollout, before the next one starts."""
        self.agent.tallies.add("steps", int(self.team.total(np.array(rollout.rewards.size))))
        if self.s.clip_rewards:
            rollout.rewards = rollout.rewards.clip(-1, 1)
        if self.staged:
            kept = self.forward.turn()
            rollout.obs, self.actor.version = rollout.obs or kept, self.version
            self.check(self.staged.check)
        if self.s.normalize_obs or self.s.normalize_returns:
            with self.device.learning():
                self._observe(rollout)

    def _observe(self, rollout: Rollout) -> None:
        tallies = self.agent.tallies
        for index, part in enumerate(self.policy.inputs):
            if getattr(part, "adaptive", False):
                x = rollout.obs[index] if part.size <= LARGE_OBSERVATION else rollout.last_obs[index]
                x = (self.device.download(x) if isinstance(x, Tensor) else x).reshape(-1, part.size).astype(float)
                sums = np.concatenate([[len(x)], x.sum(0), np.einsum("ij,ij->j", x, x)])
                tallies.add(f"obs/{index}", self.team.total(sums))
        if self.s.normalize_returns:
            returns, keep = rollout.rewards.astype(float), self.s.gamma * ~rollout.first
            for t in range(len(returns)):
                returns[t] = self.returns = returns[t] + keep[t] * self.returns
            tallies.add("returns", self.team.total(np.array([returns.size, np.vdot(returns, returns)])))
        self.agent.adapt(self.policy)

    def tensors(self, leaves: list[Any]) -> tuple[list[Tensor], Tensor | None]:
        """The observation's leaves on the device, and the mask."""
        parts = [x if isinstance(x, Tensor) else self.device.upload(x) for x in leaves]
        return (parts[:-1], parts[-1]) if self.s.mask else (parts, None)

    @torch.no_grad()
    def batch(self, rollout: Rollout) -> Batch:
        upload, extras, envs = self.device.upload, rollout.extras, self.s.num_envs
        state = after = None
        if "state" in extras:
            state = upload(extras["state"][0])
            after = upload(np.concatenate([extras["next_state"][-1], extras["next_state"][rollout.truncated]]))
        edges = [np.concatenate(pair) for pair in zip(rollout.last_obs, rollout.final_obs, strict=True)]
        values = self.values(*self.tensors(edges), after)
        rewards, discounts = upload(rollout.rewards) * self.policy.reward_scale, upload(rollout.discounts)
        if len(values) > envs:
            rewards, discounts = fold_truncations(rewards, discounts, upload(rollout.truncated), values[envs:])
        steps = Steps(*self.tensors(rollout.obs), upload(rollout.first), state, upload(extras["choice"]))
        log_probs = upload(extras["log_prob"]) if "log_prob" in extras else torch.zeros_like(rewards)
        return Batch(steps, log_probs, rewards, discounts, values[:envs])

    def _gradient(self, *args: Any) -> Any:
        self.replica.grads.zero_()
        encoder = self.policy.encoder
        if encoder is not None:
            encoder.train()
        with torch.enable_grad():
            with self.device.autocast():
                result = self.loss(*args)
            loss, *rest = result if isinstance(result, tuple) else (result,)
            (loss * self.s.rollout * self.s.num_envs if self.s.sum_losses else loss).backward()
        if encoder is not None:
            encoder.eval()
        return rest

    def update(self, *args: Any) -> Any:
        """One gradient step on `loss(*args)`. Returns what else the loss returned."""
        s, agent = self.s, self.agent
        rest = self.gradient(*args)
        self.team.average(self.replica.grads)
        lr = s.lr * max(1 - agent.steps / s.steps, 0) if s.lr_decay else s.lr
        if s.lr_halving_steps:
            lr /= 1 + agent.steps / s.lr_halving_steps
        if self.staged:
            self.staged.step(lr)
            self.version += 1
        else:
            self.check(agent.optimizer.step, {"weights": self.replica.grads.numpy()}, lr=lr, max_norm=s.max_norm)
            self.replica.load(agent.params["weights"])
            self.version = self.actor.version = agent.optimizer.updates
        self.gauges["lr"] = lr
        return rest

    def check(self, function: Any, *args: Any, **kwargs: Any) -> None:
        try:
            function(*args, **kwargs)
        except FloatingPointError:
            raise FloatingPointError(
                f"the {self.s.algo} loss or its gradient is not finite at step {self.agent.steps:,}, and was not "
                "applied. Lower lr, scale the rewards, or look for the cause in the model."
            ) from None

    def measure_lag(self, rollout: Rollout) -> None:
        """The updates made between an action and the last update that learnt from it."""
        versions = rollout.extras["version"]
        self.gauges["lag"] = self.version - 1 - int(versions.sum()) / versions.size
        self.gauges["max_lag"] = max(self.gauges.get("max_lag", 0), self.version - 1 - int(versions[0, 0]))

    def write_back(self) -> None:
        """Makes the agent whole, for a checkpoint."""
        if self.staged:
            self.staged.write_back()
        for name, buffer in model_buffers(self.policy).items():
            if buffer.isfinite().all():
                self.agent.tallies[name] = self.device.download(buffer)

    def close(self) -> None:
        self.write_back()


class PPOLearner(Learner):
    def loss(self, *args: Any) -> Tensor:
        (steps, *columns, index), s = args, self.s
        anchor, targets, advantages = (select(x, index, bool(s.lstm)) for x in columns)
        weights = {"value_weight": s.value_weight, "entropy_weight": s.entropy_weight}
        return ppo_loss(self.policy, steps, anchor, targets, advantages, clip=s.clip, **weights)

    def learn(self, rollout: Rollout) -> Iterator[float]:
        s, batch = self.s, self.batch(rollout)
        columns = ppo_targets(self.policy, batch, lam=s.lam, normalize_advantages=s.normalize_advantages)
        count = s.num_envs if s.lstm else s.num_envs * s.rollout
        orders = self.device.upload(np.stack([self.rng.permutation(count) for _ in range(s.epochs)]))
        minibatches = [index for order in orders for index in order.tensor_split(min(s.minibatches, count))]
        for done, index in enumerate(minibatches, 1):
            self.update(batch.steps.select(index), *columns, index)
            if done == len(minibatches):
                self.measure_lag(rollout)
            yield done / len(minibatches)


class QLearner(Learner):
    """n-step Q-learning, one-step Q-learning and Sarsa, around one target network that all learners share."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.target = Replica(self.policy, self.target_place(), native=not self.device.staged)
        self.target_age = -1
        self.schedule()

    def target_place(self) -> torch.device:
        return self.device.place

    def schedule(self) -> None:
        """Lowers this learner's ε towards its own final rate, and renews the target network when that is due."""
        s, tallies, steps = self.s, self.agent.tallies, self.agent.steps
        final = s.epsilon[self.index % len(s.epsilon)]
        self.gauges["epsilon"] = self.actor.epsilon = final + (1 - final) * max(1 - steps / s.epsilon_steps, 0)
        if steps - tallies["target_age"] >= s.target_steps:
            tallies["target"], tallies["target_age"] = self.device.download(self.replica.weights), steps
        if self.target_age != tallies["target_age"]:
            self.target_age = int(tallies["target_age"])
            self.target.load(tallies["target"])
        for ours, theirs in zip(self.target.policy.buffers(), self.policy.buffers(), strict=True):
            ours.copy_(theirs)

    def take(self, rollout: Rollout) -> None:
        super().take(rollout)
        with self.device.learning():
            self.schedule()

    def values(self, obs: list[Tensor], mask: Tensor | None, state: Tensor | None) -> Tensor:
        frozen = q_values(self.target.policy, obs, mask)
        if self.s.algo != "sarsa":
            return frozen.amax(1)
        # The next action is not chosen yet, so draw one as the actor would.
        choices = epsilon_greedy(q_values(self.policy, obs, mask).numpy(), self.actor.epsilon, self.rng)
        return frozen.gather(1, torch.from_numpy(choices))[:, 0]

    def loss(self, *args: Any) -> Any:
        return q_loss(self.policy, self.target.policy, args[0], algo=self.s.algo)
