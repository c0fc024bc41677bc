"""A space as a flat list of leaves, each an array of fixed shape, and the way back to the nested value."""

import math
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from asyncrl.core.checks import Mismatch, unknown

Path: TypeAlias = tuple[Hashable, ...]
Tree: TypeAlias = "int | dict[Hashable, Tree] | tuple[Tree, ...]"  # shaped like the space, with each leaf's index
LEAST_SIDE = 8  # An array with a shorter side is read as a vector, and not as an image.
PLAIN_SIDE = 16  # Two axes that are not of bytes need sides this long to be an image, or twice that with no bounds.


def label(path: Path) -> str:
    return "".join(f"[{key!r}]" for key in path)


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def require_parts(names: Iterable[str], paths: Iterable[Path], setting: str) -> None:
    """Refuse a dotted name that leads to no part of an observation with these leaves."""
    known = dict.fromkeys(dotted(path[:end]) for path in paths for end in range(1, len(path) + 1))
    for name in (name for name in names if name not in known):
        cause = unknown("key", name, known) if known else "the observation is no Dict"
        raise Mismatch(f"{setting} must name parts of the observation: {cause}")


@dataclass(frozen=True, eq=False)
class Leaf:
    """`low` and `high` are inclusive, of the leaf's dtype, and either single numbers or of the leaf's shape.

    "Text" is padded bytes. The mask of a padded Sequence has the kind "Stack" if the env stacks the items, and
    otherwise "Sequence".
    """

    path: Path
    kind: Literal["Box", "Discrete", "MultiDiscrete", "MultiBinary", "Text", "Sequence", "Stack"]
    shape: tuple[int, ...]
    dtype: np.dtype
    low: np.ndarray
    high: np.ndarray

    @property
    def label(self) -> str:
        return label(self.path)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `low` and `high`, each [size]."""
        return np.broadcast_to(self.low, self.shape).flatten(), np.broadcast_to(self.high, self.shape).flatten()

    def blank(self, count: int) -> np.ndarray:
        """Return `count` rows of the value nearest to zero that the leaf allows."""
        return np.zeros((count, *self.shape), self.dtype).clip(self.low, self.high)

    def rows(self, x: Any) -> Any:
        """Join the leading axes of a tensor of this leaf's values into one."""
        return x.flatten(0, x.ndim - len(self.shape) - 1)

    def counts(self) -> list[int]:
        """Return how many values each element of a discrete leaf can take."""
        return [int(high) - int(low) + 1 for low, high in zip(*self.bounds(), strict=True)]


def nest(tree: Tree, leaves: Sequence[Any]) -> Any:
    if isinstance(tree, int):
        return leaves[tree]
    if isinstance(tree, dict):
        return {key: nest(part, leaves) for key, part in tree.items()}
    return tuple(nest(part, leaves) for part in tree)


def part_at(value: Any, path: Path, name: str) -> Any:
    try:
        for key in path:
            value = value[key]
    except (LookupError, TypeError):
        raise Mismatch(f"{name}{label(path)} is missing") from None
    return value


@dataclass(frozen=True, eq=False)
class Space:
    leaves: tuple[Leaf, ...]
    tree: Tree

    def nest(self, leaves: Sequence[Any]) -> Any:
        return nest(self.tree, leaves)

    def split(self, value: Any, name: str) -> list[Any]:
        """Return the leaves of a nested value, which errors call `name`."""
        return [part_at(value, leaf.path, name) for leaf in self.leaves]

    def without(self, names: Collection[str]) -> "Space":
        """Return the space less the parts with these dotted names. In a Tuple, () holds the place of each."""
        kept: list[Leaf] = []

        def prune(tree: Tree, path: Path) -> Tree:
            if dotted(path) in names:
                return ()
            if isinstance(tree, dict):
                return {key: prune(tree[key], (*path, key)) for key in tree if dotted((*path, key)) not in names}
            if isinstance(tree, tuple):
                return tuple(prune(part, (*path, index)) for index, part in enumerate(tree))
            kept.append(self.leaves[tree])
            return len(kept) - 1

        tree = prune(self.tree, ())
        return Space(tuple(kept), tree)

    @cached_property
    def ragged(self) -> dict[int, list[int]]:
        """The index of each Sequence's mask, with those of its items' leaves, and that of each Text, with none."""
        found: dict[int, list[int]] = {}
        for index, leaf in enumerate(self.leaves):
            if leaf.kind == "Text":
                found[index] = []
            elif leaf.kind in ("Sequence", "Stack"):
                start = (*leaf.path[:-1], "items")
                found[index] = [n for n, each in enumerate(self.leaves) if each.path[: len(start)] == start]
        return found

    @cached_property
    def masks(self) -> dict[int, int]:
        """The index of the mask, for each leaf of a Sequence's items."""
        return {item: mask for mask, items in self.ragged.items() for item in items}

    @cached_property
    def units(self) -> tuple[Leaf, ...]:
        """The leaves as a network takes them: of a Sequence's items, each describes one item."""
        units = list(self.leaves)
        for index in self.masks:
            leaf = units[index]
            low, high = (np.broadcast_to(bound, leaf.shape)[0, ...] for bound in (leaf.low, leaf.high))
            units[index] = replace(leaf, shape=leaf.shape[1:], low=low, high=high)
        return tuple(units)


class Image(NamedTuple):
    rows: int
    columns: int
    channels: int
    channels_first: bool
    frames: int = 1  # Above 1, the array is [frames, rows, columns, channels / frames].


def guess_channels(shape: tuple[int, ...]) -> str | None:
    """Find the channels beside two equal sides, or on the one short axis. Return None if the shape has neither."""
    first, middle, last = shape
    if first != last and middle in (first, last):
        return "first" if middle == last else "last"
    if min(first, last) < LEAST_SIDE:
        return "first" if first <= last else "last"
    return None


def _is_grey_picture(leaf: Leaf) -> bool:
    """Tell a picture from a table, or from a stack of vectors, whose columns are few or have bounds of their own."""
    if leaf.dtype == np.uint8:
        return True
    low, high = leaf.bounds()
    if min(leaf.shape) < PLAIN_SIDE or (low != low[0]).any() or (high != high[0]).any():
        return False
    return min(leaf.shape) >= 2 * PLAIN_SIDE or max(abs(float(low[0])), abs(float(high[0]))) < 2**16


def image_of(leaf: Leaf, channels: str) -> Image | None:
    """Return the leaf's layout if it is an image, or a stack of them. `channels` is the setting of that name."""
    shape, frames = leaf.shape, 1
    if (
        leaf.kind != "Box"
        or not leaf.size
        or not (len(shape) in (3, 4) or (len(shape) == 2 and _is_grey_picture(leaf)))
    ):
        return None
    if len(shape) == 2:
        shape, channels = (1, *shape), "first"
    elif len(shape) == 4 and max(shape[2:]) < LEAST_SIDE:  # The stack is the last axis, or the one before it.
        shape, channels = (*shape[:2], shape[2] * shape[3]), "last"
    elif len(shape) == 4:
        frames, shape = shape[0], shape[1:]
    if channels == "auto":
        channels = guess_channels(shape) or "shorter"
    a, b, c = shape
    first = a <= c if channels == "shorter" else channels == "first"
    image = Image(b, c, frames * a, True) if first else Image(a, b, frames * c, False, frames)
    return image if min(image.rows, image.columns) >= LEAST_SIDE else None
