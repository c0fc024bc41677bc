from typing import Any

from numpy import ndarray

MAX_ROWS: int

def level_sizes(rows: int) -> list[int]: ...

class Rows:
    def __init__(
        self, arrays: dict[Any, ndarray], depth: int, stack: int, horizon: int, gamma: float, alpha: float
    ): ...
    def add(
        self,
        ids: ndarray,
        obs: ndarray,
        actions: ndarray,
        rewards: ndarray,
        next_obs: ndarray,
        terminated: ndarray,
        truncated: ndarray,
    ) -> None: ...
    def draw(self, uniform: ndarray, wanted: ndarray, batch: dict[str, ndarray]) -> ndarray: ...
    def update(self, names: ndarray, priorities: ndarray) -> None: ...
