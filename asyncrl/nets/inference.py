"""A policy's whole pass without gradients, with no call of torch between the observation and the heads' outputs."""

from typing import Any

import torch
from torch import Tensor, nn

from asyncrl.nets.encoders import Encoder
from asyncrl.nets.layers import CNN, MLP
from asyncrl.nets.native.passes import Chain
from asyncrl.nets.native.stack import is_untouched, plan_sequence
from asyncrl.nets.normalizers import ObsNormalizer


class Inference:
    def __init__(self, normalizer: ObsNormalizer, cnns: list[Chain], heads: list[Chain]) -> None:
        self.normalizer = normalizer
        self.cnns = cnns
        self.heads = heads
        self.params = [param for chain in (*cnns, *heads) for param in chain.params]

    def __call__(self, obs: Tensor) -> list[Tensor]:
        rows = self.normalizer.standardise(obs)
        for cnn in self.cnns:
            rows = cnn.outputs(rows)
        return [torch.from_numpy(head.outputs(rows)) for head in self.heads]


def whole_chain(stack: nn.Module, width: int) -> Chain | None:
    """Returns None unless the kernel can run the whole stack in one call, on rows of this width."""
    if (type(stack) is not MLP and type(stack) is not CNN) or not is_untouched(stack):
        return None
    steps = plan_sequence(stack)
    fits = len(steps) == 1 and torch.Size(stack.input_shape).numel() == width
    return steps[0] if fits and isinstance(steps[0], Chain) else None


def plan_inference(policy: Any) -> list[Inference]:
    """Plans nothing unless the observation is one array, and the kernel can run every layer."""
    encoder = policy.encoder
    heads = [policy.actor, policy.critic] if policy.head == "dueling" else [policy.actor]
    if type(encoder) is not Encoder or encoder.model is not None or len(encoder.inputs) > 1 or policy.lstm is not None:
        return []
    normalizer, cnns = encoder.inputs[0], list(encoder.cnns.values())
    if type(normalizer) is not ObsNormalizer or not normalizer.suits_kernel():
        return []
    if not all(map(is_untouched, [policy, encoder, normalizer])) or any(n > 1 for n, _ in encoder.layouts.values()):
        return []
    chains, width = [], normalizer.size
    for stack in (*cnns, *heads):
        if not (chain := whole_chain(stack, width)):
            return []
        chains.append(chain)
        width = chain.shape.numel() if stack in cnns else width
    return [Inference(normalizer, chains[: len(cnns)], chains[len(cnns) :])]
