"""An algorithm's view of its run: the progress so far, and makers of the parts that depend on where it runs."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from asyncrl.devices.device import Placement
from asyncrl.learning.networks import Networks
from asyncrl.learning.optimizer import Optimizer
from asyncrl.learning.replay import Replay
from asyncrl.learning.rewards import Rewards
from asyncrl.learning.search import Search
from asyncrl.learning.target import Module, Target
from asyncrl.nets.actions import Head
from asyncrl.nets.encoders import Encoder
from asyncrl.nets.policy import Policy
from asyncrl.settings.schema import OptimizerConfig, ReplayConfig


class Context:
    """The context makes an algorithm's parts. They follow the run's settings, and are checkpointed automatically.

    Attributes:
        action_size: The numbers in a raw action, which the docs call K.
        spaces: Gymnasium's spaces of one observation and of one action.
        agents: The names of the game's possible agents, if the algorithm `sees` slots.
        state_shape: The shape of the game's state, if the algorithm sees that.
        steps: The run's env steps so far, counting all of its learners.
        total_steps: The env steps after which the run will end.
        index: The learner's number among the ranks, the `learners` or Hogwild's workers.
    """

    def __init__(
        self,
        networks: Networks,
        rewards: Rewards,
        optimizer: OptimizerConfig,
        replay: ReplayConfig,
        placement: Placement,
        total_steps: int,
        spaces: tuple[Any, Any],
    ) -> None:
        self.spaces = spaces
        self.networks = networks
        self.rewards = rewards
        self.placement = placement
        self.device = placement.device
        self.observation_space = networks.observation_space
        self.action_space = networks.action_space
        self.action_size = sum(leaf.size for leaf in self.action_space.leaves)
        self.agents = placement.agents
        self.state_shape = placement.state_shape
        self.index = placement.index
        self.steps = placement.steps
        self.previous_steps = 0
        self.exactly_on_policy = False  # The policy, with its normalisers, is still the one that chose the actions.
        self.undisturbed = False  # No code of the user's can have run since the last update, so its checks still hold.
        self.total_steps = total_steps
        self.search: Search | None = None  # If it is set, a squashed policy explores with its noise.
        self.optimizers: list[Optimizer] = []
        self.replays: list[Replay] = []
        self._optimizer_config = optimizer
        self._replay_config = replay

    def policy(self, head: Head = "actor-critic", network: nn.Module | None = None) -> Policy:
        """Make a network that acts.

        Args:
            head: "actor-critic" gives a distribution over any actions, and a value. "q" and "dueling" give the
                Q-values of Discrete actions. For a bounded Box, "squashed" gives tanh of a Gaussian, and
                "deterministic" gives outputs whose tanh is the action.
            network: A module of your own in place of the built-in layers. It maps N observations to the head's [N,
                outputs], as docs/algorithms.md describes.
        """
        return self.networks.policy(head, self.rewards.normalizer, network)

    def encoder(self) -> Encoder:
        """Make a module from N observations to [N, encoder.size] features. It holds the user's model, if any."""
        return self.networks.encoder()

    def mlp(
        self, inputs: int, outputs: int, *, copies: int | None = None, gain: float = 1.0, critic: bool = False
    ) -> nn.Module:
        """Make a module from [N, inputs] to [N, outputs], with the layers that the `hidden` setting gives.

        Args:
            inputs: Number of features that the first layer takes.
            outputs: Number that the last layer gives.
            copies: Number of independent MLPs, which run as one batched product and give [copies, N, outputs].
            gain: Scale of the last layer's orthogonal initialisation.
            critic: Whether it is a critic, whose layers `critic_hidden` gives.
        """
        return self.networks.mlp(inputs, outputs, gain, copies, critic)

    def optimizer(self, *parts: nn.Module | Tensor | Iterable[Tensor], lr: float | None = None) -> Optimizer:
        """Make the optimizer that the settings name, with their learning rate schedule and gradient clipping.

        Args:
            parts: The modules and parameters to update, none of which may have an optimizer yet.
            lr: Learning rate in place of the `lr` setting.
        """
        sources = tuple(x for part in parts for x in ([part] if isinstance(part, nn.Module | Tensor) else part))
        config = self._optimizer_config if lr is None else replace(self._optimizer_config, lr=lr)
        optimizer = Optimizer(sources, config, self.placement)
        if any(set(optimizer.parameters()) & set(other.parameters()) for other in self.optimizers):
            raise ValueError("a parameter can have only one optimizer")
        self.optimizers.append(optimizer)
        return optimizer

    def target(self, module: Module) -> Target[Module]:
        """Make a target network: a frozen copy, which shares the normalisers with the original.

        Args:
            module: The module to copy. `Target.update` moves the copy towards it.
        """
        return Target(module, [*self.networks.inputs, self.rewards.normalizer])

    def replay(self) -> Replay:
        """Make a replay memory, which the run fills with every rollout. It is kept on the device if it fits there."""
        self.replays.append(Replay(self._replay_config, self.networks, self.rewards, self.placement))
        return self.replays[-1]

    def search_until(self, changes: int) -> Search:
        """Explore with strong noise until the rewards have changed so many times. Learners divide that count."""
        placement, sizes = self.placement, [leaf.size for leaf in self.observation_space.leaves]
        own = math.ceil(changes * placement.share.fraction)
        # The last slot stands for the rows that only pad a batch.
        self.search = Search(placement.slots + 1, sizes, self.action_size, own, placement.seed)
        return self.search

    def every(self, steps: int) -> bool:
        """Tell whether the newest rollout took the run's count of env steps past a multiple of a period.

        In Hogwild mode this is true for just one worker in each period.

        Args:
            steps: The period, in env steps.
        """
        return self.steps // steps > self.previous_steps // steps

    def average(self, tensor: Tensor) -> Tensor:
        """Return the mean over the ranks or learners, for a decision that they must all make alike. Each must call it.

        Args:
            tensor: This learner's value.
        """
        return self.placement.share.average(tensor.detach().clone())

    def advance(self, steps: int, newest: int, exactly_on_policy: bool) -> None:
        """The run has now taken `steps` steps. The `newest` are this learner's, and Hogwild's others have the rest."""
        self.previous_steps = steps - newest
        self.steps = steps
        self.exactly_on_policy = exactly_on_policy
