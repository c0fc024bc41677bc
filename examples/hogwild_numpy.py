"""Hogwild with gradients from anywhere. Here they are worked out by hand, for a linear regression, with no torch."""

import numpy as np

import asyncrl

TRUTH = np.linspace(-1, 1, 10)


def train(rank: int, params: asyncrl.SharedArrays, optimizer: asyncrl.SharedAdam) -> None:
    for _ in range(1000):
        x = np.random.normal(size=(32, 10))
        optimizer.step({"w": 2 * x.T @ (x @ params["w"] - x @ TRUTH) / len(x)})


with asyncrl.SharedArrays({"w": np.zeros(10, "float32")}) as params, asyncrl.SharedAdam(params, lr=0.01) as optimizer:
    asyncrl.Workers(train, count=2, args=(params, optimizer), seed=1).join()
    print("error", np.abs(params["w"] - TRUTH).max())
