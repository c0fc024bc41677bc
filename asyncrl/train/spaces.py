"""Gymnasium spaces as the plain data that networks are built from and checkpoints hold, and back."""

from typing import Any

import numpy as np
from gymnasium import spaces

from asyncrl.algos.inputs import Space


def _bound(array: np.ndarray) -> Any:
    return array.flat[0].item() if array.size and (array == array.flat[0]).all() else array.tolist()


def describe(space: Any) -> Space:
    if isinstance(space, spaces.Dict):
        return {"kind": "Dict", "parts": {key: describe(part) for key, part in space.spaces.items()}}
    if isinstance(space, spaces.Tuple):
        return {"kind": "Tuple", "parts": dict(enumerate(map(describe, space.spaces)))}
    common = {"shape": [int(side) for side in space.shape], "dtype": space.dtype.name}
    if isinstance(space, spaces.Box):
        return {"kind": "Box", **common, "low": _bound(space.low), "high": _bound(space.high)}
    if isinstance(space, spaces.MultiBinary):
        kind, counts, starts = "MultiBinary", np.full(space.shape, 2), np.zeros(space.shape, int)
    elif isinstance(space, spaces.Discrete):
        kind, counts, starts = "Discrete", np.array(space.n), np.array(space.start)
    else:
        kind, counts, starts = "MultiDiscrete", space.nvec, space.start
    return {"kind": kind, **common, "counts": counts.ravel().tolist(), "starts": starts.ravel().tolist()}


def rebuild(space: Space) -> spaces.Space:
    kind = space["kind"]
    if kind == "Dict":
        return spaces.Dict([(key, rebuild(part)) for key, part in space["parts"].items()])
    if kind == "Tuple":
        return spaces.Tuple(map(rebuild, space["parts"].values()))
    shape, dtype = space["shape"], space["dtype"]
    if kind == "Box":
        return spaces.Box(np.full(shape, space["low"], dtype), np.full(shape, space["high"], dtype), dtype=dtype)
    if kind == "MultiBinary":
        return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
    if kind == "Discrete":
        return spaces.Discrete(space["counts"][0], start=space["starts"][0], dtype=dtype)
    return spaces.MultiDiscrete(np.reshape(space["counts"], shape), dtype, start=np.reshape(space["starts"], shape))


def outline(space: Space) -> Any:
    """What a network depends on: everything but the bounds of a Box."""
    if "parts" in space:
        return [(key, outline(part)) for key, part in space["parts"].items()]
    return space["kind"], *(space["counts"] if "counts" in space else space["shape"])
