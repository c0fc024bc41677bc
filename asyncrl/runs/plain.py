"""Spaces and env arguments as plain data, which a checkpoint can hold and safely give back."""

import ast
import numbers
from collections.abc import Hashable, Mapping
from enum import Enum
from pathlib import Path, PurePath
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from asyncrl.core.spaces import Leaf, Space, Tree, label

PlainSpace: TypeAlias = dict[str, Any]  # a leaf's kind, shape, dtype and range; or a container's kind and parts


def _key(key: Hashable, path: tuple[Hashable, ...]) -> Hashable:
    """The built-in value that finds the same entry of a dict."""
    plain: Any = key.item() if isinstance(key, np.generic) else key
    if isinstance(plain, tuple):
        plain = tuple(_key(item, path) for item in plain)
    elif isinstance(plain, str | numbers.Integral) and not isinstance(plain, bool):
        plain = "".join(plain) if isinstance(plain, str) else int(plain)
    if type(plain) not in (str, int, float, bool, bytes, tuple, type(None)) or plain not in {key: None}:
        raise ValueError(f"the Dict key {label((*path, key))} cannot be saved in a checkpoint: use text or numbers")
    return plain


def space_to_plain(space: Space) -> PlainSpace:
    def visit(tree: Tree, path: tuple[Hashable, ...]) -> PlainSpace:
        if not isinstance(tree, int):
            kind, parts = ("Dict", tree) if isinstance(tree, dict) else ("Tuple", dict(enumerate(tree)))
            return {"kind": kind, "parts": {_key(key, path): visit(part, (*path, key)) for key, part in parts.items()}}
        leaf = space.leaves[tree]
        common = {"kind": leaf.kind, "shape": [int(side) for side in leaf.shape], "dtype": leaf.dtype.name}
        if leaf.kind == "Box":
            return {**common, "low": leaf.low.tolist(), "high": leaf.high.tolist()}
        return {**common, "counts": leaf.counts(), "starts": leaf.bounds()[0].tolist()}

    return visit(space.tree, ())


def space_from_plain(plain: PlainSpace) -> Space:
    leaves: list[Leaf] = []

    def visit(node: PlainSpace, path: tuple[Hashable, ...]) -> Tree:
        if "parts" in node:
            parts = {key: visit(part, (*path, key)) for key, part in node["parts"].items()}
            return parts if node["kind"] == "Dict" else tuple(parts.values())
        shape, dtype = tuple(node["shape"]), np.dtype(node["dtype"])
        if node["kind"] == "Box":
            low, high = np.array(node["low"], dtype), np.array(node["high"], dtype)
        else:
            ends = [start + count - 1 for start, count in zip(node["starts"], node["counts"], strict=True)]
            low, high = np.array(node["starts"], dtype).reshape(shape), np.array(ends, dtype).reshape(shape)
        leaves.append(Leaf(path, node["kind"], shape, dtype, low, high))
        return len(leaves) - 1

    tree = visit(plain, ())
    return Space(tuple(leaves), tree)


class Lost(NamedTuple):
    """The stand-in for a value that was not stored: a secret, or an object that has no plain form."""

    kind: str


def is_plain(value: object) -> bool:
    """Tell whether a checkpoint can hold the value as it is, and `decode` would leave it alone."""
    if type(value) is dict:
        return all(type(key) is str and not key.startswith("$") and is_plain(item) for key, item in value.items())
    if type(value) in (list, tuple):
        return all(map(is_plain, value))  # type: ignore[call-overload]
    return type(value) in (bool, int, float, str, type(None))


def encode(value: Any) -> Any:
    """What TOML has no form for becomes a table with one key, which starts with `$`."""
    kind = type(value)
    if kind in (bool, float) or (kind is int and abs(value) < 2**63) or (kind is str and value.isprintable()):
        return value
    if kind in (int, str, bytes, complex, type(None)):
        return {"$literal": ascii(value)}
    if kind is list:
        return [encode(item) for item in value]
    if kind in (tuple, set, frozenset):  # A set is sorted, so that equal values are encoded alike in any process.
        items = [encode(item) for item in value]
        return {f"${kind.__name__}": items if kind is tuple else sorted(items, key=repr)}
    if kind is range:
        return {"$range": [value.start, value.stop, value.step]}
    if isinstance(value, Mapping):
        if all(type(key) is str and key.isprintable() and not key.startswith("$") for key in value):
            return {key: encode(item) for key, item in value.items()}
        return {"$dict": [[encode(key), encode(item)] for key, item in value.items()]}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcU":
        form = "$array" if isinstance(value, np.ndarray) else "$scalar"
        return {form: [value.dtype.str, list(value.shape), encode(value.ravel().tolist())]}
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.number | np.bool_)):
        return {"$dtype" if isinstance(value, np.dtype) else "$type": np.dtype(value).str}
    if isinstance(value, PurePath):
        return {"$path": encode(str(value))}
    if isinstance(value, Enum):
        return {"$lost": f"{kind.__name__}.{value.name}"}
    return {"$lost": value.kind if kind is Lost else kind.__name__}


DECODERS: dict[str, Any] = {
    "$literal": ast.literal_eval,
    "$tuple": tuple,
    "$set": set,
    "$frozenset": frozenset,
    "$range": lambda parts: range(*parts),
    "$dict": dict,
    "$array": lambda parts: np.array(parts[2], parts[0]).reshape(parts[1]),
    "$scalar": lambda parts: np.array(parts[2], parts[0])[0],
    "$dtype": np.dtype,
    "$type": lambda name: np.dtype(name).type,
    "$path": lambda text: Path(text) if text else Lost("Path"),
    "$lost": Lost,
}


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    if len(value) == 1 and (tag := next(iter(value))) in DECODERS:
        return DECODERS[tag](decode(value[tag]))
    return {key: decode(item) for key, item in value.items()}


def is_missing(value: Any) -> bool:
    """Tell whether a value that has been read back is, or holds, a `Lost`."""
    if isinstance(value, Mapping):
        return any(map(is_missing, value.items()))
    return type(value) is Lost or (type(value) in (list, tuple, set, frozenset) and any(map(is_missing, value)))


def lost_keys(kwargs: Mapping[str, Any]) -> list[str]:
    """The arguments that are, or hold, something that cannot be kept."""

    def is_lost(value: Any) -> bool:
        if isinstance(value, dict):
            return "$lost" in value or any(map(is_lost, value.values()))
        return isinstance(value, list) and any(map(is_lost, value))

    return [key for key, value in kwargs.items() if is_lost(encode(value))]
