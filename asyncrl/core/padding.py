"""Observations with no fixed size, as leaves that have one.

A Sequence becomes {"items": [max_items, ...], "mask": [max_items]}, and text its UTF-8 bytes with zeros after them.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from asyncrl.core.checks import Mismatch, conform
from asyncrl.core.spaces import Leaf, Space, label, part_at


def _text(leaf: Leaf, text: Any, name: str) -> list[np.ndarray]:
    if not isinstance(text, str):
        raise Mismatch(f"{name} must be text, got {text!r:.80}")
    data = text.encode()
    if len(data) > leaf.size:
        limit = "its space's max_length or else max_items"
        raise Mismatch(f"{name} has {len(data)} bytes, where {limit} allows {leaf.size}: {text!r:.80}")
    return [np.frombuffer(bytearray(data.ljust(leaf.size, b"\0")), np.uint8)]


def _sequence(mask: Leaf, leaves: list[Leaf], sequence: Any, name: str) -> list[np.ndarray]:
    """Return the padded leaves of the items, and then the mask."""
    if not hasattr(sequence, "__len__"):
        raise Mismatch(f"{name} must be a sequence, got {sequence!r:.80}")
    arrays: list[np.ndarray] = []
    count = 0
    for leaf in leaves:
        path = leaf.path[len(mask.path) :]
        is_stacked = mask.kind == "Stack" or not path
        values = part_at(sequence, path, name) if is_stacked else [part_at(item, path, name) for item in sequence]
        count = count if arrays else len(values)
        if count > mask.size:
            raise Mismatch(f"{name} has {count} items, and max_items is {mask.size}: raise that setting")
        array = leaf.blank(1)[0]
        array[:count] = conform(name + label(path), values, (count, *leaf.shape[1:]), leaf.dtype)
        arrays.append(array)
    return [*arrays, np.arange(mask.size) < count]


def _is_padded(part: Any, leaf: Leaf) -> bool:
    """A rollout and an export have observations in this form already, and a policy takes those too."""
    if leaf.kind != "Text":
        part = part["mask"] if isinstance(part, Mapping) and part.keys() == {"items", "mask"} else None
    return getattr(part, "shape", ())[-1:] == leaf.shape and "U" not in str(part.dtype) and part.dtype != object


def padded(space: Space, value: Any, name: str, batched: bool = False) -> list[Any]:
    """Return the leaves of an observation, or of a batch in gymnasium's form. Errors call it `name`."""
    if not space.ragged:
        return space.split(value, name)
    parts: dict[int, np.ndarray] = {}
    for index, items in space.ragged.items():
        leaf, leaves = space.leaves[index], [space.leaves[item] for item in items]
        path = leaf.path[:-1] if items else leaf.path
        part, where = part_at(value, path, name), name + label(path)
        if not _is_padded(part, leaf):
            each = part if batched else [part]
            rows = [_sequence(leaf, leaves, x, where) if items else _text(leaf, x, where) for x in each]
            arrays = [np.stack(column) for column in zip(*rows, strict=True)] if batched else rows[0]
            parts |= dict(zip([*items, index], arrays, strict=True))
    return [parts[n] if n in parts else part_at(value, leaf.path, name) for n, leaf in enumerate(space.leaves)]
