"""What an algorithm is given: its spaces, the run's progress, and makers of the parts that depend on where it runs."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal

from torch import Tensor, nn

from asyncrl.algos.device_replay import Replay, ReplayConfig
from asyncrl.algos.flat_optimizer import Optimizer, OptimizerConfig
from asyncrl.algos.placement import Device
from asyncrl.algos.target import Module, Target
from asyncrl.core.fields import pick, setting
from asyncrl.core.segment import require_memory
from asyncrl.core.spaces import Leaf, Space
from asyncrl.nets.actions import Head
from asyncrl.nets.encoders import Encoder, image_of, inputs_for
from asyncrl.nets.layers import CNN, MLP, Ensemble
from asyncrl.nets.normalizers import RewardNormalizer
from asyncrl.nets.policy import Policy, mask_leaf

BYTES_A_WEIGHT = 32  # with its gradient, its moments, a target and a checkpoint's copies


@dataclass(frozen=True)
class NetworkConfig:
    hidden: tuple[int, ...] = setting((64, 64), "the layers of each head, such as `64,64`", 1, 16_384)
    activation: Literal["tanh", "relu"] = setting("tanh", "`tanh` or `relu`, in the heads")
    layer_norm: bool = setting(False, "a LayerNorm before each activation")
    convs: tuple[tuple[int, int, int], ...] = setting(
        ((16, 6, 3), (32, 4, 2)), "an image's convolutions, as `(channels,kernel,stride),...`", 1, 16_384
    )
    image_features: int = setting(128, "the dense layer after them", 1, 16_384)
    channels: Literal["auto", "first", "last", "shorter"] = setting(
        "auto", "an image's channel axis: `first`, `last`, the `shorter` of those two, or `auto`"
    )
    lstm: int = setting(0, "the size of the memory, or 0. It is cleared when an episode ends", 0, 4096)
    action_std: float = setting(1.0, "the first noise of Box actions, as a share of half their range", 0, above=True)
    normalize_obs: bool = setting(False, "standardises each Box value by its running statistics, and clips it to ±10")
    scale_one_hot: bool = setting(False, "a Discrete observation of n values is a one-hot of √n, up to 10, and not 1")
    pixel_floor: float = setting(
        0.1, "times an image's mean variance, is added to each pixel's. A large one scales all pixels alike", 0, 1000
    )


@dataclass(frozen=True)
class RewardConfig:
    gamma: float = setting(0.99, "the discount", 0, 1)
    horizon: float = setting(
        0.0, "above 0, lowers the discount to look only this many mean episodes ahead. Giving `gamma` turns it off", 0
    )
    normalize_returns: bool = setting(
        False, "divides rewards by the root mean square of the discounted return, and clips them to ±10"
    )
    clip_rewards: bool = setting(False, "clips rewards to ±1")


class Context:
    """The parts that it makes follow the run's settings, and are checkpointed with no help from the algorithm.

    Attributes:
        action_size: K, the numbers in a raw action.
        steps: the run's env steps so far, over all of its learners.
        total_steps: where the run will end.
        index: this learner's number: its Hogwild worker's, or its rank.
    """

    device: Device

    def __init__(
        self,
        spaces: tuple[Space, Space],
        settings: Mapping[str, Any],
        model: Callable[[], nn.Module] | None = None,
        stack: int = 1,
    ) -> None:
        self.observation_space, self.action_space = spaces
        self.network = network = pick(NetworkConfig, settings)
        self.rewards = pick(RewardConfig, settings)
        self._optimizer = pick(OptimizerConfig, settings)
        self._replay = pick(ReplayConfig, settings)
        self._mask = settings.get("mask", "")
        self._model = model
        self._stack = stack  # the frames in an observation, where it is known to be a stack of them
        self._weights = 0
        self.previous_steps = 0
        self.average_in_place: Callable[[Tensor], Tensor] = lambda tensor: tensor
        mask = mask_leaf(self.observation_space, self._mask)
        self.inputs = inputs_for(
            self.observation_space,
            network.normalize_obs,
            network.scale_one_hot,
            network.pixel_floor,
            network.channels,
            mask,
        )
        self.reward_normalizer = RewardNormalizer(self.rewards.normalize_returns)
        self.optimizers: list[Optimizer] = []
        self.replays: list[Replay] = []
        self.action_size = sum(leaf.size for leaf in self.action_space.leaves)
        self.steps = 0
        self.total_steps = settings.get("steps", 1)
        self.index = 0

    def policy(self, head: Head = "actor-critic") -> Policy:
        """A network that acts.

        Args:
            head: "actor-critic" for a distribution over any actions, and a value; "q" or "dueling" for the Q-values
                of Discrete actions; "squashed" (a Gaussian inside tanh) or "deterministic" (tanh) for a bounded Box.
        """
        network = self.network
        self._reserve(4 * network.lstm**2, "lstm")
        return Policy(
            self.encoder(),
            self.action_space,
            self.reward_normalizer,
            lambda inputs, outputs, gain: self.mlp(inputs, outputs, gain=gain),
            head=head,
            lstm=network.lstm,
            action_std=network.action_std,
            mask=self._mask,
        )

    def encoder(self) -> Encoder:
        """A module from N observations to [N, encoder.size], with weights of its own: the user's model, if given."""
        return Encoder(self.observation_space, self.inputs, self._cnn, self._model() if self._model else None)

    def _cnn(self, leaf: Leaf) -> CNN | None:
        network = self.network
        if not (image := image_of(leaf, network.channels)):
            return None
        places, channels, weights = image.rows * image.columns, image.channels, 0
        for width, kernel, stride in network.convs:
            if kernel**2 < places:
                weights += kernel**2 * channels * width
                places, channels = math.ceil(places / stride**2), width
        self._reserve(weights + places * channels * network.image_features, "convs or image_features")
        return CNN(image, network.convs, network.image_features, network.layer_norm)

    def mlp(self, inputs: int, outputs: int, *, copies: int | None = None, gain: float = 1.0) -> nn.Module:
        """A module from [N, inputs] to [N, outputs], through the `hidden` layers.

        Args:
            inputs: its first width.
            outputs: its last.
            copies: makes this many as one batched product, which gives [copies, N, outputs].
            gain: the norm that its last layer starts with.
        """
        network = self.network
        sizes = [inputs, *network.hidden, outputs]
        self._reserve((copies or 1) * sum(a * b for a, b in pairwise(sizes)), "hidden")
        options = sizes, network.activation, network.layer_norm, gain
        return MLP(*options) if copies is None else Ensemble(copies, *options)

    def _reserve(self, weights: int, names: str) -> None:
        self._weights += weights
        require_memory("the network", BYTES_A_WEIGHT * self._weights, f"Lower {names}")

    def optimizer(self, *parts: nn.Module | Tensor | Iterable[Tensor], lr: float | None = None) -> Optimizer:
        """The run's `optimizer`, with its schedule and its norm clip.

        Args:
            parts: modules or parameters, none of which has an optimizer yet.
            lr: in place of the `lr` setting.
        """
        sources = tuple(x for part in parts for x in ([part] if isinstance(part, nn.Module | Tensor) else part))
        optimizer = Optimizer(sources, self._optimizer if lr is None else replace(self._optimizer, lr=lr))
        if any(set(optimizer.parameters()) & set(other.parameters()) for other in self.optimizers):
            raise ValueError("a parameter can have only one optimizer")
        self.optimizers.append(optimizer)
        return optimizer

    def target(self, module: Module) -> Target[Module]:
        """A frozen copy, which shares the normalisers.

        Args:
            module: what `Target.update` will follow.
        """
        return Target(module, [*self.inputs, self.reward_normalizer])

    def replay(self) -> Replay:
        """A memory of the run's transitions, on the device if it fits there."""
        self.replays.append(Replay(self._replay, self.rewards.gamma, self._stack, self.reward_normalizer))
        return self.replays[-1]

    def every(self, steps: int) -> bool:
        """Whether the newest rollout took the run past a multiple of some number of env steps.

        Args:
            steps: the period.
        """
        return self.steps // steps > self.previous_steps // steps

    def average(self, tensor: Tensor) -> Tensor:
        """The mean over the ranks, for a decision that they must all make alike. Every rank must call it.

        Args:
            tensor: this rank's value.
        """
        return self.average_in_place(tensor.detach().clone())
