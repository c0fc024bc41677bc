from typing import Any

from numpy import ndarray

MAX_ROWS: int

def row_words(action_bytes: int, frame_bytes: int) -> int: ...
def level_sizes(rows: int) -> list[int]: ...
def weigh(weights: ndarray, beta: float) -> None: ...

class Rows:
    def __init__(
        self,
        arrays: dict[Any, ndarray],
        action_bytes: int,
        frame_bytes: int,
        depth: int,
        stack: int,
        horizon: int,
        gamma: float,
        alpha: float,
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
