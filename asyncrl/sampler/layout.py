"""Converts between gymnasium's spaces and the package's own, and lays an env's values out in the ring."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike

from asyncrl.core.checks import Mismatch, conform
from asyncrl.core.spaces import Leaf, Path, Space, Tree, dotted, label

FIXED_SIZE = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Padded(spaces.Box):
    """The bytes of a text or the mask of a Sequence, as a `Leaf` of this `kind` has them."""

    def __init__(self, kind: str, length: int) -> None:
        is_text = kind == "Text"
        super().__init__(0, 255 if is_text else 1, (length,), np.uint8 if is_text else np.bool_)
        self.kind = kind


def _parts(space: spaces.Space, path: Path = ()) -> Iterator[tuple[Path, spaces.Space]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
            yield from _parts(part, (*path, key))
    else:
        yield path, space


def _tree(space: spaces.Space, paths: Sequence[Path | None], path: Path = ()) -> Tree:
    """Build the tree of `paths`. Any other part is dropped from a Dict, and becomes () in a Tuple to keep indices."""
    if isinstance(space, spaces.Dict):
        parts = {key: _tree(part, paths, (*path, key)) for key, part in space.spaces.items()}
        return {key: tree for key, tree in parts.items() if tree != () or isinstance(space.spaces[key], spaces.Tuple)}
    if isinstance(space, spaces.Tuple):
        return tuple(_tree(part, paths, (*path, index)) for index, part in enumerate(space.spaces))
    return paths.index(path) if path in paths else ()


def _bound(values: ArrayLike, dtype: np.dtype) -> np.ndarray:
    array = np.asarray(values, dtype)
    return np.array(array.flat[0] if array.size and (array == array.flat[0]).all() else array)


def _leaf(path: Path, space: Any) -> Leaf:
    shape = tuple(int(side) for side in space.shape)
    dtype = np.dtype(space.dtype)
    if isinstance(space, spaces.Box):
        kind: Any = space.kind if isinstance(space, Padded) else "Box"
        return Leaf(path, kind, shape, dtype, _bound(space.low, dtype), _bound(space.high, dtype))
    if isinstance(space, spaces.MultiBinary):
        return Leaf(path, "MultiBinary", shape, dtype, _bound(0, dtype), _bound(1, dtype))
    low = _bound(space.start, dtype)
    if isinstance(space, spaces.Discrete):
        return Leaf(path, "Discrete", shape, dtype, low, _bound(space.start + (space.n - 1), dtype))
    return Leaf(path, "MultiDiscrete", shape, dtype, low, _bound(space.start + (space.nvec - 1), dtype))


def describe(space: spaces.Space) -> Space:
    """Return the fixed-size parts of a gymnasium space as a Space."""
    leaves = tuple(_leaf(path, part) for path, part in _parts(space) if isinstance(part, FIXED_SIZE))
    return Space(leaves, _tree(space, [leaf.path for leaf in leaves]))


def paths_in(space: spaces.Space) -> list[Path]:
    return [path for path, _ in _parts(space)]


def fixed_size(space: Any, most: int, ignored: Collection[str], path: Path = ()) -> spaces.Space:
    """Return the space as training sees it: without the `ignored` parts, and padded to `most` items or bytes.

    With a `most` of 0, what has no fixed size stays as it is, and a layout then passes over it.
    """
    if dotted(path) in ignored:
        return spaces.Tuple(())  # It holds the place of a Tuple's part.
    if isinstance(space, spaces.Dict):
        kept = [key for key in space if dotted((*path, key)) not in ignored]
        return spaces.Dict([(key, fixed_size(space[key], most, ignored, (*path, key))) for key in kept])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(fixed_size(part, most, ignored, (*path, index)) for index, part in enumerate(space))
    if isinstance(space, FIXED_SIZE) or not most:
        return space
    if isinstance(space, spaces.Text):
        return Padded("Text", space.max_length * max(len(each.encode()) for each in space.character_set))
    if space.dtype is not None and space.dtype.kind == "U":  # as MiniGrid's missions are
        return Padded("Text", most)
    if isinstance(space, spaces.Sequence) and all(isinstance(x, FIXED_SIZE) for _, x in _parts(space.feature_space)):
        item = describe(space.feature_space)
        kinds: Any = {"Discrete": "MultiDiscrete"}
        rows = (replace(x, kind=kinds.get(x.kind, x.kind), shape=(most, *x.shape)) for x in item.leaves)
        mask = Padded("Stack" if space.stack else "Sequence", most)
        return spaces.Dict([("items", to_gymnasium(Space(tuple(rows), item.tree))), ("mask", mask)])
    leave_out = f", or leave it out with --set ignore_keys={dotted(path)}" if path else ""
    raise Mismatch(
        f"its observation{label(path)} is {space!s:.200}, which no network here can read. Wrap the env to give it as "
        f"arrays or a Sequence of them{leave_out}."
    )


def to_gymnasium(space: Space) -> spaces.Space:
    """Return the space for a user's module, in which a Sequence is one again, and a text is a Box of bytes."""

    def build(tree: Tree) -> spaces.Space:
        if isinstance(tree, dict) and isinstance(mask := tree.get("mask"), int) and space.ragged.get(mask):
            return spaces.Sequence(build(tree["items"]), stack=True)
        if isinstance(tree, dict):
            parts: Any = [(key, build(part)) for key, part in tree.items()]  # a list, since a dict would be sorted
            return spaces.Dict(parts)
        if isinstance(tree, tuple):
            return spaces.Tuple(map(build, tree))
        leaf = space.units[tree]
        low, high = (bound.reshape(leaf.shape) for bound in leaf.bounds())
        if leaf.kind in ("Box", "Text"):
            return spaces.Box(low, high, dtype=leaf.dtype.type)
        if leaf.kind == "MultiBinary":
            return spaces.MultiBinary(leaf.shape[0] if len(leaf.shape) == 1 else leaf.shape)
        if leaf.kind == "Discrete" or not leaf.shape:
            return spaces.Discrete(leaf.counts()[0], start=int(low), dtype=leaf.dtype.type)
        return spaces.MultiDiscrete(np.reshape(leaf.counts(), leaf.shape), leaf.dtype.type, start=low)

    return build(space.tree)


def blank(leaf: Leaf, count: int) -> np.ndarray:
    """Return `count` rows of the value nearest to zero that the leaf allows."""
    return np.full(count, None) if leaf.dtype == object else leaf.blank(count)


def as_rows(leaf: Leaf, values: Any, count: int) -> np.ndarray:
    """Return `count` observations of a leaf as one contiguous array."""
    if leaf.dtype == object:
        return np.fromiter(values, object, count)
    if type(values) is np.ndarray and values.ndim == 2 and values.flags.fnc and values.shape[1] <= 8:
        columns, values = values.T, np.empty(values.shape, values.dtype)
        for index, column in enumerate(columns):  # numpy would copy it a row at a time, which is far slower.
            values[:, index] = column
    return conform(f"its observation{leaf.label}", values, (count, *leaf.shape), leaf.dtype)


class Layout:
    """Says which arrays the observation ring has.

    `ring` lists the observation's fixed-size leaves, then any action mask, then the variable-size parts. Those parts
    have dtype object and travel in the payloads. With `strict` they are left out, unless `fixed_size` has padded them.
    """

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, masked: bool, strict: bool) -> None:
        for path, part in _parts(action_space):
            if not isinstance(part, FIXED_SIZE):
                raise ValueError(
                    f"action_space{label(path)} is a {type(part).__name__}, which has no fixed size in shared memory. "
                    "Use Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of them."
                )
        self.strict = strict
        self.obs = describe(observation_space)
        if strict and not self.obs.leaves:
            raise ValueError(f"the observation_space, {observation_space}, has no part of a fixed size to learn from")
        variable = [path for path, part in _parts(observation_space) if not isinstance(part, FIXED_SIZE)]
        self.actions = describe(action_space)
        # Gymnasium hands an env the keys in the batched space's order.
        self.action_tree = _tree(batch_space(action_space), [leaf.path for leaf in self.actions.leaves])
        self.choices = [count for leaf in self.actions.leaves if leaf.kind != "Box" for count in leaf.counts()]

        zero = np.array(0, np.int8)
        mask_leaf = Leaf(("action mask",), "MultiBinary", (sum(self.choices),), zero.dtype, zero, zero + 1)
        mask = [mask_leaf] if masked else []
        objects = [Leaf(path, "Box", (), np.dtype(object), zero, zero) for path in variable if not strict]
        self.mask_index = len(self.obs.leaves)
        self.ring = [*self.obs.leaves, *mask, *objects]
        self.carried = Space((*self.obs.leaves, *objects), ())  # what is taken from the env's own observation
        paths = [None if leaf in mask else leaf.path for leaf in self.ring]
        self.ring_tree = _tree(observation_space, paths)
