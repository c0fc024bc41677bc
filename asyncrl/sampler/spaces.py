"""A space as a flat list of leaves, each an array of fixed shape, and the way back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_space

from asyncrl.core.checks import Mismatch

Tree = Any  # dicts and tuples shaped like the space, with each leaf's index in its place


class Leaf(NamedTuple):
    path: tuple[Any, ...]
    space: Any
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def label(self) -> str:
        return _label(self.path)


def _label(path: tuple[Any, ...]) -> str:
    return "".join(f"[{key!r}]" for key in path)


def flatten(space: Space, name: str) -> tuple[list[Leaf], Tree]:
    leaves: list[Leaf] = []

    def visit(space: Any, path: tuple[Any, ...]) -> Tree:
        if isinstance(space, spaces.Dict):
            return {key: visit(part, (*path, key)) for key, part in space.spaces.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(visit(part, (*path, index)) for index, part in enumerate(space.spaces))
        if not isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            raise ValueError(
                f"{name}{_label(path)} is a {type(space).__name__}, which has no fixed size in shared memory. "
                "Use Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of them."
            )
        leaves.append(Leaf(path, space, tuple(space.shape or ()), np.dtype(space.dtype)))
        return len(leaves) - 1

    return leaves, visit(space, ())


def nest(tree: Tree, leaves: Sequence[Any]) -> Any:
    if isinstance(tree, int):
        return leaves[tree]
    if isinstance(tree, dict):
        return {key: nest(part, leaves) for key, part in tree.items()}
    return tuple(nest(part, leaves) for part in tree)


def _in_order_of(space: Any, tree: Tree) -> Tree:
    if isinstance(tree, dict):
        return {key: _in_order_of(part, tree[key]) for key, part in space.spaces.items()}
    return tuple(map(_in_order_of, space.spaces, tree)) if isinstance(tree, tuple) else tree


class Layout:
    def __init__(self, observation_space: Space, action_space: Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.obs, self.obs_tree = flatten(observation_space, "observation_space")
        self.actions, tree = flatten(action_space, "action_space")
        self.action_tree = _in_order_of(batch_space(action_space), tree)  # the order that gymnasium hands an env

    def split_actions(self, actions: Any) -> list[Any]:
        values = []
        for leaf in self.actions:
            value = actions
            try:
                for key in leaf.path:
                    value = value[key]
            except (LookupError, TypeError):
                raise Mismatch(f"actions{leaf.label} is missing") from None
            values.append(value)
        return values
