from collections.abc import Callable
from enum import IntEnum
from typing import Any

from numpy import ndarray

from asyncrl.core.segment import Segment
from asyncrl.sampler.backends.slots import Report
from asyncrl.sampler.layout import Layout
from asyncrl.sampler.shard import Shard

class Op(IntEnum):
    RESET = 0
    RESET_WITH_NO_OPTIONS = 1
    STEP = 2
    STEP_AND_RESET = 3
    ROLLOUT_RESET = 4
    ROLLOUT_STEP = 5

class Board:
    obs: list[ndarray]
    cells: ndarray
    def __init__(
        self, segment: Segment, notes: Segment, layout: Layout, starts: ndarray, bounds: list[int], rows: int
    ) -> None: ...
    def choose(self, chosen: ndarray) -> None: ...
    def acting(self) -> ndarray: ...

class Stepper:
    def __init__(self, board: Board, worker: int, shard: Shard) -> None: ...
    def serve(self, spin: float) -> None: ...

class Dispatcher:
    local: Stepper | None
    waited: float
    def __init__(self, board: Board, spin: float) -> None: ...
    def submit(self, envs: ndarray, rows: ndarray | None, op: Op, actions: list[Any] | None) -> None: ...
    def free_envs(self, slots: ndarray, pending: ndarray) -> ndarray | None: ...
    def slots_of(self, envs: ndarray) -> ndarray: ...
    def mail(self, worker: int) -> None: ...
    def wait(self, envs: ndarray | None, check: Callable[[], None], timeout: float | None = None) -> bool: ...
    def take_rows(self, start: int, count: int, check: Callable[[], None]) -> ndarray: ...
    def rewind(self, row: int) -> None: ...
    def clear_lane(self, worker: int) -> None: ...
    def results(self, envs: ndarray) -> tuple[ndarray, ndarray, ndarray, list[tuple[int, list[Any]]]]: ...

class Tape:
    rewards: ndarray
    terminated: ndarray
    truncated: ndarray
    present: ndarray
    first: ndarray
    acting: ndarray
    episodes: list[dict[str, float]]
    notes: list[tuple[int, int, int, tuple[tuple[ndarray, list[ndarray]] | None, Report | None]]]
    def __init__(self, board: Board, length: int, columns: ndarray) -> None: ...
    def write(self, t: int, envs: ndarray) -> None: ...
