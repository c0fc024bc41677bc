"""Errors, and the checks on arguments that every part shares."""

import difflib
import math
import numbers
import time
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np


class WorkerError(RuntimeError):
    """A worker process or an env raised an exception, died or stalled. The message names it and gives the cause."""

    rank: int | None = None


class Mismatch(ValueError):
    """A value does not fit its declared shape or type. In a batch, `row` says which row is at fault."""

    def __init__(self, text: str, row: int | None = None) -> None:
        super().__init__(text)
        self.row = row


class Overflow(Mismatch, FloatingPointError):
    """A finite value is too large for its declared type, which would turn it into infinity."""


def deadline_after(timeout: float | None) -> float:
    """Return the `time.monotonic()` at which `timeout` runs out."""
    if timeout is not None and not timeout >= 0:
        raise ValueError(f"timeout must be None or at least 0 seconds, got {timeout!r}")
    return math.inf if timeout is None else time.monotonic() + timeout


def whole(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number, at least {least}; got {value!r}")
    return int(value)


def ceil_div(total: int, size: int) -> int:
    return (total + size - 1) // size


def unknown(what: str, name: object, known: Iterable[str]) -> str:
    """Return the error message for a `name` that is not one of `known`. It suggests the nearest match."""
    names = list(known)
    near = difflib.get_close_matches(str(name), [each for each in names if each[:1] == str(name)[:1]], n=1, cutoff=0.66)
    near = near or difflib.get_close_matches(str(name), names, n=1)
    hint = f"Did you mean {near[0]!r}?" if near else f"Choose from: {', '.join(names)}."
    return f"unknown {what} {name!r}. {hint}"


def same_keys(given: Collection[str], declared: Collection[str]) -> None:
    if set(given) != set(declared):
        raise Mismatch(f"expected the keys {list(declared)}, got {list(given)}")


def conform(name: str, value: Any, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return `value` as a contiguous array. It refuses another shape, and a cast that would do more than round."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError) as error:
        raise Mismatch(f"{name} is not an array of numbers: {error}") from None
    if array.shape == (0,) == shape[:1]:  # an empty list cannot say what shape its rows would have
        array = array.reshape(shape)
    if array.shape != shape:
        raise Mismatch(f"{name} has shape {array.shape}; it is declared as {shape}")
    if array.dtype.kind not in "biufc" or (array.dtype.kind == "c" and dtype.kind != "c"):
        raise Mismatch(f"{name} holds {array.dtype} values; it is declared as {dtype}")
    if array.dtype == dtype or (array.dtype.kind in "biu" and dtype.char in "fd"):  # these cannot overflow
        return np.asarray(array, dtype, order="C")
    try:
        with np.errstate(all="ignore", over="raise"):
            cast = np.asarray(array, dtype, order="C")
    except FloatingPointError:
        raise Overflow(f"{name} holds {array.dtype} values that are too large for its declared {dtype}") from None
    if dtype.kind not in "fc" and not (cast == array).all():
        raise Mismatch(f"{name} holds {array.dtype} values that do not fit its declared {dtype}")
    return cast
