"""Building an algorithm's networks from the run's settings."""

import math
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn

from asyncrl.core.shared.segment import require_memory
from asyncrl.core.spaces import Image, Leaf, Space, image_of, require_parts
from asyncrl.devices.peers import Peers
from asyncrl.nets.actions import Q_HEADS, Head
from asyncrl.nets.encoders import Encoder, Obs, OneHot, View
from asyncrl.nets.layers import CNN, MLP, Ensemble, unpadded
from asyncrl.nets.models import ModelEncoder
from asyncrl.nets.normalizers import ObsNormalizer, RewardNormalizer
from asyncrl.nets.policy import Policy, mask_leaf
from asyncrl.nets.ragged import trimmed
from asyncrl.settings.schema import NetworkConfig

BYTES_A_WEIGHT = 32  # This counts its gradient, its moments, a target and a checkpoint's copies.


def _is_picture(leaf: Leaf) -> bool:
    return leaf.dtype == "uint8" and len(leaf.shape) > 2 and not leaf.low.any() and bool((leaf.high == 255).all())


class Networks:
    """All the networks of one algorithm share their `inputs`, which turn each leaf of an observation into floats."""

    def __init__(
        self, config: NetworkConfig, spaces: tuple[Space, Space], mask: str, model: Callable[[Space], nn.Module] | None
    ) -> None:
        for name, space in zip(("observation", "action"), spaces, strict=True):
            if not any(leaf.size for leaf in space.leaves):
                raise ValueError(f"the {name} space has size 0, and a policy needs at least one number there")
        self.config = config
        self.observation_space, self.action_space = spaces
        self.mask = mask
        self._model = model
        self.has_critic = False
        self._weights = 0
        self._has_lone_cnn = False
        self._unchanged: list[tuple[Tensor, Tensor]] = []  # A starting policy's parameters, and their first values.
        self.inputs = [self._to_floats(leaf) for leaf in self.observation_space.units]
        self._view = self._view_of(self.observation_space)
        self._privileged = [n for n in range(len(self.inputs)) if n not in self._view.indices]

    def _view_of(self, space: Space) -> View:
        names = self.config.critic_keys
        # A Sequence goes whole to one side or the other.
        masks = [space.leaves[index].path[:-1] for index in space.masks.values()]
        others = [leaf.path for n, leaf in enumerate(space.leaves) if n not in space.masks and not space.ragged.get(n)]
        require_parts(names, [*others, *masks], "critic_keys")
        actors = space.without(names)
        if not any(leaf.size for leaf in actors.leaves):
            raise ValueError("critic_keys names the whole observation, which leaves the actor nothing to see")
        return View(space, actors, list(map(space.leaves.index, actors.leaves)), list(map(self._is_typed, space.units)))

    def _image(self, leaf: Leaf) -> Image | None:
        is_plain = len(leaf.shape) == 3 or (len(leaf.shape) == 2 and leaf.dtype == "uint8")
        if self.config.strict_images and not _is_picture(leaf):
            return None
        return image_of(leaf, self.config.channels) if is_plain or self.config.all_images else None

    def _is_typed(self, leaf: Leaf) -> bool:
        """Tell whether a user's module gets the leaf as it is. Whole numbers that are no pixels may be ids."""
        if not self.config.typed_inputs:
            return leaf.kind not in ("Box", "MultiBinary")
        is_bytes = self._image(leaf) and leaf.high.max() == 255 and (leaf.dtype == "uint8" or len(leaf.shape) > 2)
        return leaf.dtype.kind != "f" and not is_bytes

    def _to_floats(self, leaf: Leaf) -> nn.Module:
        config = self.config
        if leaf.kind in ("Text", "Sequence", "Stack"):
            return nn.Identity()
        if "Discrete" in leaf.kind:
            return OneHot(leaf, config.scale_one_hot)
        is_mask = leaf is mask_leaf(self.observation_space, self.mask)
        adaptive = config.normalize_obs and leaf.kind == "Box" and leaf.size > 0 and not is_mask
        floor = config.pixel_floor if self._image(leaf) else 0.0
        normalizer = ObsNormalizer(leaf, adaptive, floor, config.obs_limit)
        if config.strict_images and not _is_picture(leaf):
            normalizer.scale.fill_(1)
        return normalizer

    def start_from(self, policy: Policy) -> None:
        """Hold the normalisers until an update changes this policy, and let them move only slowly from then on."""
        self._unchanged = [(param, param.detach().clone()) for param in policy.parameters()]
        for part in self.inputs:
            if isinstance(part, ObsNormalizer) and part.adaptive:
                part.settle()

    def adapts(self) -> bool:
        """Tell whether the normalisers are to take in the newest observations."""
        if not all(torch.equal(*pair) for pair in self._unchanged):
            self._unchanged = []
        return self.config.normalize_obs and not self._unchanged

    def update_normalizers(self, peers: Peers, obs: Obs, present: Tensor | None) -> None:
        space = self.observation_space
        obs = trimmed(space, obs) if space.masks else obs
        for index, (part, x) in enumerate(zip(self.inputs, obs, strict=False)):
            if isinstance(part, ObsNormalizer) and part.adaptive:
                counted = present
                if index in space.masks:  # All the items count alike, and the padding does not count.
                    mask = obs[space.masks[index]]
                    counted = mask if present is None else mask & present.reshape(-1, 1)
                part.merge(*peers.gather_tensor(part.moments(x, counted)))

    def policy(self, head: Head, reward_normalizer: RewardNormalizer, network: nn.Module | None) -> Policy:
        config = self.config
        if network is not None and self._model:
            raise ValueError("this algorithm's policy is a network of its own, so it takes no model")
        self._reserve(4 * config.lstm**2, "lstm")
        numbers = sum(leaf.size for leaf in self.action_space.leaves if leaf.kind == "Box")
        # With more noise a body of many joints may learn to move on its back. A lone action needs more to explore.
        action_std = max(0.5, 0.75 / math.sqrt(numbers or 1)) if config.action_std == "auto" else config.action_std
        model = self._model(self._view.actors) if self._model else network
        if getattr(model, "has_heads", False):
            network = model
        if network is not None and config.lstm:
            raise ValueError("a network that has its own heads takes no lstm: give it a memory of its own")
        if self._privileged and (head in Q_HEADS or (head == "actor-critic" and network is not None)):
            raise ValueError("critic_keys needs a critic that is apart from the actor, as in ppo, impala, a3c and sac")
        encoder, privileged = self._encoder(model, []), None
        # Critics that are kept apart have encoders of their own, unless they share the policy's memory.
        if self._privileged and (head == "actor-critic" or config.lstm or encoder.state_size):
            privileged = Encoder(self._view, self.inputs, self._cnn, self._privileged)
        parts = encoder, privileged, self.action_space, reward_normalizer, self.mlp if network is None else None
        return Policy(*parts, head=head, lstm=config.lstm, action_std=action_std, mask=self.mask)

    def encoder(self) -> Encoder:
        model = self._model(self._view.actors) if self._model else None
        if getattr(model, "has_heads", False):
            raise ValueError("this algorithm needs the model as an encoder too, so that cannot have heads")
        return self._encoder(model, self._privileged)

    def _encoder(self, model: nn.Module | None, more: list[int]) -> Encoder:
        """Return an encoder of what the actor sees, and of these `more` leaves."""
        parts = self._view, self.inputs, self._cnn
        if model is None:
            return Encoder(*parts, sorted(self._view.indices + more))
        return ModelEncoder(model, *parts, more)

    def _cnn(self, leaf: Leaf) -> CNN | None:
        config = self.config
        if not (image := self._image(leaf)):
            return None
        if config.strict_images and unpadded(min(image.rows, image.columns), config.convs) < 1:
            return None
        is_lone = isinstance(self.observation_space.tree, int)
        features = (512 if is_lone else 256) if config.image_features == "auto" else config.image_features
        self._has_lone_cnn = is_lone
        places = image.rows * image.columns
        channels = image.channels
        for width, kernel, stride in config.convs:
            if kernel**2 < places:
                self._reserve(kernel**2 * channels * width, "convs")
                places = math.ceil(places / stride**2)
                channels = width
        self._reserve(places * channels * features, "convs or image_features")
        return CNN(image, config.convs, features, config.layer_norm, pads=not config.strict_images)

    def mlp(self, inputs: int, outputs: int, gain: float, copies: int | None = None, critic: bool = False) -> nn.Module:
        self.has_critic |= critic
        key = "critic_hidden" if critic and self.config.critic_hidden != "same" else "hidden"
        widths, usual = getattr(self.config, key), () if self._has_lone_cnn else (64, 64)
        sizes = [inputs, *(usual if widths == "auto" else widths), outputs]
        self._reserve((copies or 1) * sum(a * b for a, b in pairwise(sizes)), key)
        options = sizes, self.config.activation, self.config.layer_norm, gain
        return MLP(*options) if copies is None else Ensemble(copies, *options)

    def _reserve(self, weights: int, names: str) -> None:
        self._weights += weights
        require_memory("the network", BYTES_A_WEIGHT * self._weights, f"Lower {names}")
