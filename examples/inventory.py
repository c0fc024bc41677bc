"""A small simulator of the kind that people bring: a Dict observation, an action mask, a time limit, its own metrics.

    asyncrl run examples/inventory.py:make --set mask=obs:fits --set info_sum=lost_sales --set info_last=stock \\
        --steps 200000 --out runs/inventory
    asyncrl eval runs/inventory --env-arg demand=4
    asyncrl plot runs/inventory
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

SHELF, ORDERS = 20, np.array([0, 4, 8, 12])


class Inventory(gym.Env):
    """Order stock each morning, no more than fits. Demand doubles at the weekend; stock and deliveries cost money."""

    observation_space = spaces.Dict(
        stock=spaces.Box(0, SHELF, (1,)), weekday=spaces.Discrete(7), fits=spaces.MultiBinary(len(ORDERS))
    )
    action_space = spaces.Discrete(len(ORDERS))

    def __init__(self, demand: float) -> None:
        self.demand = demand

    def observe(self) -> dict[str, Any]:
        fits = (self.stock + ORDERS <= SHELF).astype(np.int8)
        return {"stock": np.array([self.stock], np.float32), "weekday": self.weekday, "fits": fits}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.stock, self.weekday = 10, 0
        return self.observe(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        order = ORDERS[action]
        if self.stock + order > SHELF:
            raise ValueError(f"an order of {order} does not fit beside a stock of {self.stock}")
        wanted = self.np_random.poisson(self.demand * (2 if self.weekday >= 5 else 1))
        sold = min(wanted, self.stock + order)
        self.stock, self.weekday = self.stock + order - sold, (self.weekday + 1) % 7
        profit = 3 * sold - order - 2 * (order > 0) - 0.3 * self.stock
        return self.observe(), float(profit), False, False, {"lost_sales": wanted - sold, "stock": self.stock}


def make(demand: float = 3.0) -> gym.Env:
    return gym.wrappers.TimeLimit(Inventory(demand), 28)
