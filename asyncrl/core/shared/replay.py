"""A replay memory that some processes write while others sample."""

import math
import os
import random
import time
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from asyncrl.core.checks import WorkerError, ceil_div, conform, deadline_after, same_keys, whole
from asyncrl.core.host import alive
from asyncrl.core.processes.workers import raise_failures
from asyncrl.core.shared._creplay import MAX_ROWS, Rows, level_sizes, row_words, weigh
from asyncrl.core.shared.segment import Field, Shared, parse_field, require_memory

SIZE, LAST_WRITER = 4, 5  # words of a stream, as in _creplay.pyx
FLOAT, BOOL, INT = np.dtype(np.float32), np.dtype(bool), np.dtype(np.int64)


class Packing:
    """Converts between one array, or a dict of arrays, and a row of bytes."""

    def __init__(self, name: str, spec: Field | Mapping[str, Field]) -> None:
        self.name, self.named = name, isinstance(spec, Mapping)
        fields = spec if isinstance(spec, Mapping) else {name: spec}
        self.fields = {key: parse_field(key, field) for key, field in fields.items()}
        self.record = np.dtype([(key, dtype, shape) for key, (shape, dtype) in self.fields.items()], align=True)
        if not self.record.itemsize:
            raise ValueError(f"{name} must hold at least one value, got {spec!r}")

    def pack(self, value: Any, rows: tuple[int, ...]) -> np.ndarray:
        if not self.named:
            shape, dtype = self.fields[self.name]
            array = conform(self.name, value, (*rows, *shape), dtype)
            return array.ravel().view(np.uint8).reshape(-1, self.record.itemsize)
        same_keys(value, self.fields)
        records = np.zeros(math.prod(rows), self.record)
        for key, (shape, dtype) in self.fields.items():
            records[key] = conform(f"{self.name}[{key!r}]", value[key], (*rows, *shape), dtype)
        return records[:, None].view(np.uint8)

    def empty(self, rows: int) -> np.ndarray:
        if self.named:
            return np.empty(rows, self.record)
        shape, dtype = self.fields[self.name]
        return np.empty((rows, *shape), dtype)

    def unpack(self, records: np.ndarray) -> np.ndarray | dict[str, np.ndarray]:
        return {key: np.ascontiguousarray(records[key]) for key in self.fields} if self.named else records


class ReplayMemory(Shared[tuple[Rows, np.ndarray]]):
    """A replay buffer in shared memory. It is divided into streams, each one env's steps in order, with one writer.

    Args:
        capacity: Number of rows, split equally among the streams. A transition takes one row, and each episode takes
            `stack` more. When a stream is full, its oldest rows are overwritten.
        obs: The (shape, dtype) of an observation, or a dict of such pairs.
        action: The (shape, dtype) of an action, or a dict of such pairs.
        streams: Number of streams, which is usually the number of envs.
        stack: Number of frames stacked on an observation's first axis. Each frame is then stored only once.
        n_step: Rewards that a sample's return sums. A transition can be sampled once they have all arrived.
        gamma: Discount factor of that return.
        alpha: Exponent of prioritised replay, which samples in proportion to priority^alpha. 0 is uniform.
        seed: Seed of this process's sampling. Every other process that samples gets a generator of its own.
    """

    _TO_COPY = "Use sample() for copies of its transitions"

    def __init__(
        self,
        capacity: int,
        *,
        obs: Field | Mapping[str, Field],
        action: Field | Mapping[str, Field] = ((), "int64"),
        streams: int = 1,
        stack: int = 1,
        n_step: int = 1,
        gamma: float = 0.99,
        alpha: float = 0.0,
        seed: int | None = None,
    ) -> None:
        self._obs, self._action = Packing("obs", obs), Packing("action", action)
        self._streams, self._stack = whole("streams", streams), whole("stack", stack)
        self._rows = ceil_div(whole("capacity", capacity), self._streams) * self._streams
        if not (0 <= gamma <= 1 and 0 <= alpha <= 1):
            raise ValueError(f"gamma and alpha must be from 0 to 1, got {gamma!r} and {alpha!r}")
        if stack > 1 and (self._obs.named or self._obs.fields["obs"][0][:1] != (stack,)):
            raise ValueError(f"stack={stack} needs obs to be one array whose first axis is {stack} long")
        if capacity < (least := streams * 2 * (stack + whole("n_step", n_step))):
            raise ValueError(f"the capacity must be at least {least} for these streams, stack and n_step")
        self._returns = int(n_step), float(gamma), float(alpha)
        self._rng = np.random.default_rng(seed)
        self._rng_owner = os.getpid()
        self._sizes: tuple[int, int] = self._action.record.itemsize, self._obs.record.itemsize // stack
        self.nbytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in self._layout().values())
        what, remedy = "the replay memory", "Lower its capacity"
        require_memory(what, self.nbytes, remedy)
        if self._rows > MAX_ROWS:
            raise ValueError(f"the capacity must be at most {MAX_ROWS:,}; got {capacity:,}")
        self._create(what, remedy)

    def _layout(self) -> dict[Hashable, tuple[tuple[int, ...], np.dtype]]:
        return {
            "streams": ((self._streams, 8), INT),
            "top_priority": ((1,), INT),
            "rows": ((self._rows, row_words(*self._sizes)), INT),
            **{("level", level): ((size,), INT) for level, size in enumerate(level_sizes(self._rows))},
        }

    def _attach(self) -> tuple[Rows, np.ndarray]:
        arrays = self._segment.arrays(self._layout())
        depth, (n_step, gamma, alpha) = len(level_sizes(self._rows)) - 1, self._returns
        return Rows(arrays, *self._sizes, depth, self._stack, n_step, gamma, alpha), arrays["streams"]

    def __len__(self) -> int:
        """The transitions that can be sampled now."""
        return int(self._open()[1][:, SIZE].sum())

    def add(
        self,
        obs: Any,
        action: Any,
        reward: ArrayLike,
        next_obs: Any,
        terminated: ArrayLike,
        truncated: ArrayLike,
        *,
        streams: ArrayLike | None = None,
    ) -> None:
        """Add one transition, or a batch with one for each of `streams` (by default, all of them in order).

        `action` was taken on `obs` and earned `reward`; `terminated` and `truncated` are gymnasium's flags.
        At a truncation `next_obs` is the true last observation. A stream whose `obs` is not its previous
        `next_obs` starts a new sequence there, so a return never spans a gap.
        """
        rows = np.shape(reward)[:1]
        ids = np.arange(0 if rows == (0,) else self._streams) if streams is None else np.ravel(streams)
        if len(ids) != math.prod(rows):
            raise ValueError(f"got {math.prod(rows)} transitions for {len(ids)} streams; say which with streams=")
        ids = conform("streams", ids, ids.shape, INT)
        if len(ids) and not 0 <= ids.min() <= ids.max() < self._streams:
            raise ValueError(f"streams must be from 0 to {self._streams - 1}, got {streams!r}")
        rewards = conform("reward", reward, rows, FLOAT)
        if not np.isfinite(rewards).all():
            raise ValueError(f"reward must be finite, got {reward!r}")
        flags = conform("terminated", terminated, rows, BOOL), conform("truncated", truncated, rows, BOOL)
        before, after = self._obs.pack(obs, rows), self._obs.pack(next_obs, rows)
        self._open()[0].add(ids, before, self._action.pack(action, rows), rewards, after, *flags)

    def sample(self, size: int, *, beta: float = 0.4, timeout: float | None = None) -> dict[str, Any]:
        """Draw `size` transitions with replacement, first waiting up to `timeout` seconds if there are none.

        The keys are "obs", "action", "reward" (the n-step sum), "next_obs" (n steps on), "discount" (gamma^n, or 0
        after a termination), "weight" (importance weights to the power `beta`, the largest being 1) and "index".
        """
        rows = self._open()[0]
        size = whole("size", size)
        deadline = deadline_after(timeout)
        if not 0 <= beta < math.inf:
            raise ValueError(f"beta must be finite and at least 0, got {beta!r}")
        if self._rng_owner != os.getpid():
            self._rng = np.random.default_rng(random.getrandbits(64))
            self._rng_owner = os.getpid()
        packings = {"obs": self._obs, "action": self._action, "next_obs": self._obs}
        batch = {name: packing.empty(size) for name, packing in packings.items()}
        batch["index"] = np.empty(size, INT)
        batch["reward"], batch["discount"], batch["weight"] = np.empty((3, size), FLOAT)
        wanted = np.arange(size)
        while len(wanted := rows.draw(self._rng.random(len(wanted)), wanted, batch)):
            if not len(self):
                self._wait(deadline, timeout)
        weigh(batch["weight"], beta)
        return batch | {name: packing.unpack(batch[name]) for name, packing in packings.items()}

    def _wait(self, deadline: float, timeout: float | None) -> None:
        raise_failures()
        writers = set(self._open()[1][:, LAST_WRITER].tolist())
        if 0 not in writers and not any(map(alive, writers)) and not len(self):
            raise WorkerError("the replay memory is empty, and its writers have gone")
        if time.monotonic() >= deadline:
            raise TimeoutError(f"the replay memory stayed empty for {timeout} s")
        time.sleep(0.01)

    def update_priorities(self, index: ArrayLike, priorities: ArrayLike) -> None:
        """Set the `priorities` of the transitions in a sample's `index`, except any that have been overwritten."""
        names = conform("index", index, np.shape(index)[:1] or (1,), INT)
        values = conform("priorities", priorities, names.shape, np.dtype(float))
        self._open()[0].update(names, values)
