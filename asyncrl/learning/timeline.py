"""What a replay memory holds: every slot's steps in the order of [time, slot], with no room left for absent agents.

A step has an id, which counts up for ever, and is linked to the one that follows it in its slot. Observations are
kept apart as *frames*, so that each is stored once, however many steps and frame stacks it belongs to.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from asyncrl.core.shared.segment import require_memory
from asyncrl.devices.device import Device
from asyncrl.learning import _ctimeline
from asyncrl.nets.encoders import Obs

CONTINUES, TERMINATES, TRUNCATES = range(3)  # A step has one of these endings.
NONE = -1  # No step has this id.
HEADROOM = 1.125  # The frames get this much more room than they need, since an episode takes a few more than its steps.
HOST = torch.device("cpu")


class Columns:
    """Named tensors with `length` rows. The row with id i is at i % length, so the newest overwrite the oldest."""

    def __init__(self, length: int) -> None:
        self.length = length
        self.count = 0  # This is the next row's id.
        self.columns: dict[str, Tensor] = {}

    def append(self, values: dict[str, Tensor]) -> None:
        """A column that `values` leaves out gets zeros."""
        size, start = len(next(iter(values.values()))), self.count % self.length
        before_wrap = min(size, self.length - start)
        for name, column in self.columns.items():
            x = values[name] if name in values else column.new_zeros(size, *column.shape[1:])
            if x.shape[1:] != column.shape[1:]:
                raise ValueError(f"the replay memory's {name} has shape {(*column.shape[1:],)}, not {(*x.shape[1:],)}")
            column[start : start + before_wrap] = x[:before_wrap]
            if before_wrap < size:
                column[: size - before_wrap] = x[before_wrap:]
        self.count += size

    def load(self, columns: dict[str, Tensor], oldest: int) -> None:
        """Copy the rows from id `oldest` on out of the columns of a table that has another length."""
        for name, source in columns.items():
            at = oldest
            while at < self.count:
                here, there = at % self.length, at % len(source)
                size = min(self.count - at, self.length - here, len(source) - there)
                self.columns[name][here : here + size] = source[there : there + size]
                at += size

    def used(self) -> dict[str, Tensor]:
        """Return the rows in use, on the host and with no copy there, since a memory may fill most of the machine."""
        return {name: _alone(x[: self.count].to(HOST)) for name, x in self.columns.items()}


def _alone(x: Tensor) -> Tensor:
    """A view would be saved with all of its storage, so the first rows of a table get one that ends with them."""
    return x.new_empty(0).set_(x.untyped_storage()[: x.nbytes], 0, x.shape, x.stride())


class Steps(NamedTuple):
    """These N steps are about to be added. The tensors are on the device."""

    obs: Obs
    next_obs: Obs
    records: dict[str, Tensor]  # These are the actions, and whatever `act` recorded.
    rewards: np.ndarray
    endings: np.ndarray
    previous: np.ndarray  # Each follows the step with this id, or NONE.


class Timeline:
    """Has room for `length` steps, of which those from `oldest` on are kept. Its owner moves `oldest` forward.

    The `books` are on the host. Their "frames" are the ids of an observation's `stack` frames, and then the id of the
    next observation's newest one. The `records` and the `frames` are on the device for as long as they fit there.
    """

    def __init__(self, length: int, stack: int, device: Device) -> None:
        self.stack = stack
        self.device = device
        self.place = device.place
        self.resident = True
        self.oldest = 0
        self.books = Columns(length)
        self.records = Columns(length)
        self.frames = Columns(math.ceil(HEADROOM * length))
        self.previous = np.zeros(length, np.int64)  # The inverse of "following", which is not saved.
        self._oldest_frame = 0  # No frame before this one is in use.
        self._arrays: dict[str, np.ndarray] = {}  # The books' columns, as numpy sees them.
        frames, ids = torch.zeros(0, stack + 1).long(), torch.zeros(0).long()
        self._provide(self.books, {"frames": frames, "following": ids, "rewards": ids.float(), "endings": ids.char()})

    def __getitem__(self, name: str) -> np.ndarray:
        return self._arrays[name]

    @property
    def count(self) -> int:
        return self.books.count

    @property
    def observation_bytes(self) -> int:
        return max(self.stack * sum(x.nbytes for x in self.frames.columns.values()) // self.frames.length, 1)

    def rows(self, ids: np.ndarray) -> np.ndarray:
        return ids % self.books.length

    def _provide(self, table: Columns, examples: dict[str, Tensor]) -> None:
        """Make whichever of these columns the table lacks."""
        for name in [name for name in examples if name not in table.columns]:
            shape, dtype = (table.length, *examples[name].shape[1:]), examples[name].dtype
            nbytes = math.prod(shape) * dtype.itemsize
            if table is not self.books and self.resident and not self.device.has_room(nbytes):
                self.resident = False
                self.place = HOST
                for each in (self.records, self.frames):
                    each.columns = {key: x.to(HOST) for key, x in each.columns.items()}
            if table is self.books or self.place == HOST:
                # numpy's zeros take no memory until they are written, so the other columns' rows are still to come.
                unwritten = sum(map(_unwritten_bytes, (self.books, self.records, self.frames)))
                require_memory("the replay memory", nbytes + unwritten, "Lower replay_size")
                table.columns[name] = torch.from_numpy(np.zeros(nbytes or 8, np.uint8)[:nbytes]).view(dtype).view(shape)
            else:
                table.columns[name] = torch.zeros(shape, dtype=dtype, device=self.place)
            if table is self.books:
                self._arrays[name] = table.columns[name].numpy()

    def _refill(self, table: Columns, columns: dict[str, Tensor], oldest: int) -> None:
        table.columns = {}
        self._provide(table, columns)
        table.load(columns, oldest)

    def _fit_frames(self, columns: dict[str, Tensor], more: int) -> None:
        """Find the oldest frame in use, and make sure that there is room for `more`."""
        frames = self.frames
        kept = self.rows(np.arange(self.oldest, self.count))
        self._oldest_frame = int(self["frames"][kept, 0].min(initial=frames.count))
        needed = frames.count + more - self._oldest_frame
        if math.sqrt(HEADROOM) * needed > frames.length or columns is not frames.columns:
            frames.length = max(math.ceil(HEADROOM * needed), frames.length)
            self._refill(frames, columns, self._oldest_frame)

    def append(self, steps: Steps) -> None:
        """The steps get the next ids. Each one's `previous` step is either kept, or among them."""
        stack, frames, count = self.stack, self.frames, len(steps.rewards)
        ids = self.count + np.arange(count)
        rows, linked = self.rows(ids), steps.previous != NONE
        before = self.rows(steps.previous)
        endings_before = np.where(
            steps.previous < self.count, self["endings"][before], steps.endings[(steps.previous - self.count).clip(0)]
        )
        # A step that carries an episode on has its observation already, and one that terminates needs no next one.
        continuing = linked & (endings_before == CONTINUES)
        starts, ahead = np.flatnonzero(~continuing), np.flatnonzero(steps.endings != TERMINATES)
        if frames.count + (more := stack * len(starts) + len(ahead)) - self._oldest_frame > frames.length:
            self._fit_frames(frames.columns, more)

        self.books.count += count
        self["rewards"][rows] = steps.rewards
        self["endings"][rows] = steps.endings
        self.previous[rows] = steps.previous
        self["following"][rows] = NONE
        self["following"][before[linked]] = ids[linked]
        frame_ids = self["frames"]
        frame_ids[rows[starts], :-1] = frames.count + np.arange(stack * len(starts)).reshape(-1, stack)
        frame_ids[rows[ahead], -1] = frames.count + stack * len(starts) + np.arange(len(ahead))
        for age in reversed(range(stack)):
            frame_ids[rows[continuing], age] = frame_ids[before[continuing], age + 1]
        terminal = rows[steps.endings == TERMINATES]
        frame_ids[terminal, -1] = frame_ids[terminal, -2]

        chosen, moving = self.device.upload([starts, ahead])
        values = {}
        for index, (x, after) in enumerate(zip(steps.obs, steps.next_obs, strict=True)):
            x = x.index_select(0, chosen)
            if stack > 1 and index == 0:  # Only the first leaf is a stack of frames.
                parts = x.flatten(0, 1), after[:, -1].index_select(0, moving)
            else:
                parts = x if stack == 1 else x.repeat_interleave(stack, 0), after.index_select(0, moving)
            values[f"obs[{index}]"] = torch.cat(parts)
        for table, columns in ((frames, values), (self.records, steps.records)):
            self._provide(table, columns)
            table.append(columns)

    def look_ahead(self, ids: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the last step, the count and the [most, N] rewards of up to `most` steps from each of `ids` on."""
        return _ctimeline.look_ahead(self["following"], self["endings"], self["rewards"], ids, most)

    def look_back(self, ids: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the [count, ...] steps that led to each of `ids`, and where the memory still holds all of them."""
        steps, whole = [ids], np.ones(ids.shape, bool)
        for _ in range(count):
            previous = self.previous[self.rows(steps[-1])]
            whole &= previous >= self.oldest
            steps.append(np.where(whole, previous, steps[-1]))
        return np.stack(steps[:0:-1]), whole

    def frame_rows(self, ids: np.ndarray, after: np.ndarray | bool) -> np.ndarray:
        """Return the [..., stack] rows of the steps' observations, or where `after` is true, of their next ones."""
        frames = self["frames"].take(self.rows(ids), 0) % self.frames.length
        if isinstance(after, bool):
            return frames[..., 1:] if after else frames[..., :-1]
        return np.where(after[..., None], frames[..., 1:], frames[..., :-1])

    def observations(self, rows: Tensor) -> Obs:
        """`rows` come from `frame_rows`, and are at `place`."""
        first, *others = self.frames.columns.values()
        found = _take(first, rows if self.stack > 1 else rows[..., 0]), *(_take(x, rows[..., -1]) for x in others)
        return self._on_device(list(found))

    def recorded(self, name: str, rows: Tensor) -> Tensor:
        return self._on_device([_take(self.records.columns[name], rows)])[0]

    def _on_device(self, tensors: list[Tensor]) -> list[Tensor]:
        if self.resident:
            return tensors
        return self.device.upload([(x.float() if x.dtype is torch.bfloat16 else x).numpy() for x in tensors])

    def _tables(self) -> dict[str, Columns]:
        return {"books": self.books, "records": self.records, "frames": self.frames}

    def state(self) -> dict[str, Tensor]:
        state = {f"{key}/{name}": x for key, table in self._tables().items() for name, x in table.used().items()}
        return state | {"counts": torch.tensor([self.oldest, self.count, self.frames.count])}

    def restore(self, state: dict[str, Tensor], most: int) -> None:
        """Take the newest `most` steps of a `state`, in place of whatever it held."""
        oldest, self.books.count, self.frames.count = state["counts"].tolist()
        self.records.count = self.count
        self.oldest = max(oldest, self.count - most)
        books, records, frames = (
            {name.partition("/")[2]: x for name, x in state.items() if name.startswith(f"{key}/")}
            for key in self._tables()
        )
        self._refill(self.books, books, self.oldest)
        self._refill(self.records, records, self.oldest)
        ids = np.arange(self.oldest, self.count)
        following = self["following"][self.rows(ids)]
        self.previous[self.rows(ids)] = NONE
        self.previous[self.rows(following[following != NONE])] = ids[following != NONE]
        self._fit_frames(frames, 0)


def _unwritten_bytes(table: Columns) -> int:
    return sum(x[table.count :].nbytes for x in table.columns.values() if x.is_cpu)


def _take(column: Tensor, rows: Tensor) -> Tensor:
    return column.index_select(0, rows.flatten()).view(*rows.shape, *column.shape[1:])
