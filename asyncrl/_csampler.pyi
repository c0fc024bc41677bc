from collections.abc import Callable
from enum import IntEnum

from numpy import ndarray
from numpy.typing import ArrayLike

from asyncrl.core.shared.segment import Segment
from asyncrl.sampler.backends.slots import Info, InfoValues
from asyncrl.sampler.layout import Layout
from asyncrl.sampler.shard import Shard

class Op(IntEnum):
    RESET = 0
    RESET_WITH_NO_OPTIONS = 1
    STEP = 2
    STEP_AND_RESET = 3
    ROLLOUT_RESET = 4
    ROLLOUT_STEP = 5

class SharedBuffers:
    obs: list[ndarray]
    env_states: ndarray
    def __init__(
        self, segment: Segment, payloads: Segment, layout: Layout, starts: ndarray, bounds: list[int], rows: int
    ) -> None: ...
    def choose(self, chosen: ndarray) -> None: ...
    def acting(self) -> ndarray: ...

class Stepper:
    def __init__(self, buffers: SharedBuffers, worker: int, shard: Shard) -> None: ...
    def serve(self, spin: float) -> None: ...

class Dispatcher:
    local: Stepper | None
    waited: float
    def __init__(self, buffers: SharedBuffers, spin: float) -> None: ...
    def submit(self, envs: ndarray, rows: ndarray | None, op: Op, actions: list[ArrayLike] | None) -> None: ...
    def free_envs(self, slots: ndarray, pending: ndarray) -> ndarray | None: ...
    def slots_of(self, envs: ndarray) -> ndarray: ...
    def announce_request(self, worker: int) -> None: ...
    def wait(self, envs: ndarray | None, check: Callable[[], None], timeout: float | None = None) -> bool: ...
    def take_rows(self, start: int, count: int, check: Callable[[], None]) -> ndarray: ...
    def rewind(self, row: int) -> None: ...
    def clear_lane(self, worker: int) -> None: ...
    def results(self, envs: ndarray) -> tuple[ndarray, ndarray, ndarray, list[tuple[int, list[Info]]]]: ...

class RolloutWriter:
    rewards: ndarray
    terminated: ndarray
    truncated: ndarray
    present: ndarray
    first: ndarray
    acting: ndarray
    episodes: list[dict[str, float]]
    payloads: list[tuple[int, int, int, tuple[tuple[ndarray, list[ndarray]] | None, InfoValues | None]]]
    def __init__(self, buffers: SharedBuffers, length: int, columns: ndarray) -> None: ...
    def write(self, t: int, envs: ndarray) -> None: ...
