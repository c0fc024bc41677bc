"""The default encoders of what has no fixed size: a set of items, and text. Neither depends on the padding."""

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.core.spaces import Space
from asyncrl.nets.layers import MLP
from asyncrl.nets.native import can_take

ITEM_WIDTH = 64
ITEM_OUTPUTS = [4, 12, 16]  # An item gives a score for each head of attention, their values, and the maximum's.
SHARPNESS = 8.0  # Attention's scores are multiplied by this, so that it soon learns to single out one item of many.
TEXT_WIDTH, TRIGRAMS = 32, 1021  # Each run of three bytes is hashed to one of this many embeddings.


def used_length(mask: Tensor) -> int:
    """Return how many columns of a [N, length] mask are in use. That is all of them where a shape may not vary."""
    if not can_take(mask):
        return mask.shape[1]
    used = np.flatnonzero(mask.numpy().any(0))
    return int(used[-1]) + 1 if len(used) else 1


def trimmed(space: Space, obs: list[Tensor]) -> list[Tensor]:
    """Return each leaf with one leading axis, and each Sequence cut to the length of the batch's longest."""
    obs = [leaf.rows(x) for leaf, x in zip(space.leaves, obs, strict=False)]
    for mask, items in space.ragged.items():
        if items:
            obs[mask] = obs[mask].bool()
            length = used_length(obs[mask])
            for index in (*items, mask):
                obs[index] = obs[index][:, :length]
    return obs


class SetEncoder(nn.Module):
    """Maps [N, length, inputs] items and their mask to [N, size], whatever their order.

    Each item goes through an MLP together with the `context`, which is the rest of the observation. Attention picks
    out single items, a maximum tells what is there at all, and the count is given too.
    """

    def __init__(self, inputs: int, context: int) -> None:
        super().__init__()
        self.mlp = MLP([inputs + context, ITEM_WIDTH, sum(ITEM_OUTPUTS)], "relu", False, 1.0)

    def forward(self, items: Tensor, mask: Tensor, context: list[Tensor]) -> Tensor:
        length = mask.shape[1]
        x = torch.cat([items, *(each[:, None].expand(-1, length, -1) for each in context)], 2)
        scores, values, flags = self.mlp(x.flatten(0, 1)).float().unflatten(0, (-1, length)).split(ITEM_OUTPUTS, 2)
        present = mask[..., None]
        weights = (SHARPNESS * scores).masked_fill(~present, -1e9).mT.softmax(2) * present.mT
        largest = (flags * present).max(1).values.relu()
        return torch.cat([(weights @ values).flatten(1), largest, present.sum(1).float().log1p()], 1)


class TextEncoder(nn.Embedding):
    """Maps [N, length] bytes to [N, size], as a bag of their trigrams. Those that span two words tell their order."""

    def __init__(self) -> None:
        super().__init__(TRIGRAMS, TEXT_WIDTH)

    def forward(self, text: Tensor) -> Tensor:
        text = text[:, : used_length(text)].long()
        ahead = nn.functional.pad(text, (0, 2))
        trigrams = (text * 65_537 + ahead[:, 1:-1] * 257 + ahead[:, 2:]) % TRIGRAMS
        present = (text != 0).float()[..., None]
        return (super().forward(trigrams) * present).sum(1) * present.sum(1).clamp(min=1).rsqrt()
