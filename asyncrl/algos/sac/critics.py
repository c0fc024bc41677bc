"""SAC's two Q-networks."""

import torch
from torch import Tensor, nn

from asyncrl.algos.sac.histogram import Histogram
from asyncrl.learning.context import Context


class Critics(nn.Module):
    """The two Q-networks run as one batched product. If the policy has a memory, they take its `features`."""

    def __init__(
        self, context: Context, action_scale: float = 1.0, features: int = 0, bins: int = 0, gain: float = 1.0
    ) -> None:
        super().__init__()
        if not features:
            self.encoder = context.encoder()
        self.action_scale = action_scale
        self.histogram = Histogram(bins) if bins else None
        inputs = (features or self.encoder.size) + context.action_size
        self.heads = context.mlp(inputs, bins or 1, copies=2, gain=gain, critic=True)

    def outputs(self, features: Tensor, actions: Tensor) -> Tensor:
        return self.heads(torch.cat([features, self.action_scale * actions], 1)).float()

    def forward(self, features: Tensor, actions: Tensor) -> Tensor:
        outputs = self.outputs(features, actions)
        return self.histogram.mean(outputs) if self.histogram else outputs.squeeze(-1)
