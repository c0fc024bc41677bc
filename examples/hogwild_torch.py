"""A hand-written Hogwild loop for any torch module. Here two processes fit a sine wave."""

import torch
from torch import nn

import asyncrl
from asyncrl.torch import SharedRMSProp


def error(model: nn.Module) -> torch.Tensor:
    x = 6 * torch.rand(64, 1) - 3
    return (model(x) - x.sin()).square().mean()


def train(rank: int, model: nn.Module, optimizer: SharedRMSProp) -> None:
    for _ in range(1000):
        optimizer.zero_grad()
        error(model).backward()
        optimizer.step()  # updates the shared weights, and refreshes this process's copy


model = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))
optimizer = SharedRMSProp(model.parameters(), lr=2e-3)
asyncrl.Workers(train, count=2, args=(model, optimizer), seed=1).join()
optimizer.pull()
print("error", error(model).item())
