"""Dividing saved replay memories anew, for a run that carries on with another number of processes."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TypeAlias

import torch
from torch import Tensor

from asyncrl.learning.timeline import NONE

Saved: TypeAlias = dict[str, Tensor]  # What `Replay.state` returns.
BY_STEP = ("books/", "records/", "priorities")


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
