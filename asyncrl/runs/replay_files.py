"""A run's replay memories on disk, where they wait for a resume or a restart. Each process has a file of its own."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from asyncrl.runs.checkpoint import read_tensors, save_tensors

NONE = -1  # No step has this id.
Saved: TypeAlias = dict[str, Any]  # What `Replay.state` returns, and the digest of its "task".
BY_STEP = ("books/", "records/", "priorities")


class ReplayFiles(NamedTuple):
    """Without a `folder`, nothing is kept. `upgraded` brings a memory to the present format."""

    folder: Path | None
    task: str
    upgraded: Callable[[Saved], Saved]

    def path(self, process: int) -> Path:
        assert self.folder
        return self.folder / (f"replay-{process}.pt" if process else "replay.pt")

    def _read(self, path: Path) -> list[Saved]:
        return [self.upgraded(saved) for saved in read_tensors(path)]

    def read(self, process: int) -> list[Saved]:
        return self._read(self.path(process)) if self.folder and self.path(process).exists() else []

    def write(self, process: int, memories: Sequence[Saved]) -> None:
        save_tensors(self.path(process), [saved | {"task": self.task} for saved in memories])

    def divide(self, bounds: Sequence[int]) -> None:
        """Make one file for each process, out of those that another number of processes has left."""
        found = self.folder.glob("replay*.pt") if self.folder else ()
        paths = sorted(path for path in found if re.fullmatch(r"replay(-\d+)?", path.stem))
        if paths and set(paths) != set(wanted := [self.path(process) for process in range(len(bounds) - 1)]):
            by_memory = zip(*map(self._read, paths), strict=True)
            for path, *memories in zip(wanted, *(divided(each, bounds) for each in by_memory), strict=True):
                save_tensors(path, memories)
            for path in set(paths) - set(wanted):
                path.unlink()


def _selected(saved: Saved, order: Tensor) -> Saved:
    """Return a memory of the kept steps at `order`, which count from the oldest, with their frames. Ids start at 0."""
    oldest, count, _ = saved["counts"].tolist()
    own = {name: x[(oldest + order) % max(len(x), 1)] for name, x in saved.items() if name.startswith(BY_STEP[:2])}
    new_ids = torch.full((count - oldest + 1,), NONE)  # The last entry stands for no step.
    new_ids[order] = torch.arange(len(order))
    own["books/following"] = new_ids[(own["books/following"] - oldest).clamp(min=NONE)]
    used, own["books/frames"] = own["books/frames"].unique(return_inverse=True)
    frames = {name: x[used % len(x)] for name, x in saved.items() if name.startswith("frames/")}
    counts = torch.tensor([0, len(order), len(used)])
    return saved | own | frames | {"priorities": saved["priorities"][order], "counts": counts}


def _joined(memories: Sequence[Saved]) -> Saved:
    parts, counts = [], torch.zeros(3, dtype=torch.int64)
    for saved in memories:
        part = _selected(saved, torch.arange(len(saved["priorities"])))
        part["books/frames"] += counts[2]
        part["books/following"][part["books/following"] != NONE] += counts[1]
        counts += part["counts"]
        parts.append(part)
    names = [name for name in parts[0] if name.startswith((*BY_STEP, "frames/"))]
    return parts[0] | {name: torch.cat([part[name] for part in parts]) for name in names} | {"counts": counts}


def divided(memories: Sequence[Saved], bounds: Sequence[int]) -> Iterator[Saved]:
    """Yield one memory for each pair of `bounds`, in proportion to its width. Together they hold every step."""
    memories = [saved for saved in memories if len(saved["priorities"])] or memories[:1]
    whole = _joined(memories)
    by_age = torch.cat([torch.linspace(0, 1, len(saved["priorities"])) for saved in memories]).argsort(stable=True)
    for start, end in pairwise(len(by_age) * bound // bounds[-1] for bound in bounds):
        yield _selected(whole, by_age[start:end])
