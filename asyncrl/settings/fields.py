"""Settings as dataclass fields: the annotation gives a value's type, and `setting` its help and its range."""

import ast
import dataclasses
import functools
import math
import numbers
import types
import typing
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from asyncrl.core.checks import unknown

T = TypeVar("T")
Settings: TypeAlias = dict[str, Any]  # A user's `Config` may hold any type. `pick` gives a part its keys, typed.
MOST_ITEMS = 101


class Field(NamedTuple):
    default: Any
    kind: Any = Any  # This is the annotation.
    help: str = ""
    least: float = -math.inf
    most: float = math.inf
    above: bool = False  # If this is true, `least` itself is ruled out.
    constant: bool = False  # A preset or a stored run may give it, and `--set` may not.


def setting(default: T, help: str = "", least: float = -math.inf, most: float = math.inf, *, above: bool = False) -> T:
    """Declare a field of an algorithm's `Config`, with its help text and its allowed range.

    Args:
        default: The value unless a preset or the user gives another.
        help: What the setting is, for `asyncrl settings`.
        least: The lowest number allowed. In a tuple, the limit applies to every item.
        most: The highest number allowed.
        above: Whether `least` itself is ruled out too.
    """
    limits = {"help": help, "least": least, "most": most, "above": above}
    return dataclasses.field(default_factory=lambda: default, metadata=limits)


def constant(default: T, help: str, least: float = -math.inf, most: float = math.inf, *, above: bool = False) -> T:
    """Declare a tuning constant, which a preset sets and a checkpoint stores, but which is no `--set` key."""
    limits = {"help": help, "least": least, "most": most, "above": above, "constant": True}
    return dataclasses.field(default_factory=lambda: default, metadata=limits)


@functools.lru_cache(maxsize=64)
def fields_in(config: Any) -> Mapping[str, Field]:
    name = config.__qualname__
    if not dataclasses.is_dataclass(config):
        raise ValueError(f"{name} must be a dataclass")
    kinds, found = typing.get_type_hints(config), {}
    for each in dataclasses.fields(config):
        default = each.default_factory() if callable(each.default_factory) else each.default
        if default is dataclasses.MISSING:
            raise ValueError(f"{name}.{each.name} needs a default")
        limits = {key: value for key, value in each.metadata.items() if key in Field._fields}
        found[each.name] = Field(default, kinds[each.name], **limits)
    return found


def pick(config: type[T], values: Mapping[str, Any]) -> T:
    """Build a part's own `config` from all the settings of a run."""
    return config(**{each.name: values[each.name] for each in dataclasses.fields(config) if each.name in values})  # type: ignore[arg-type]


def literal(text: str) -> Any:
    """Read 1e6, 1_000_000, 64,64, [1, 2] or true as that value, and leave anything else as text."""
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text.strip().lower(), text.strip()))
    except (ValueError, SyntaxError, TypeError):
        return text


def checked(name: str, value: Any, field: Field) -> Any:
    """Return the value in its field's type, or raise a ValueError that says what to write.

    Text that does not suit the field is read as `--set` reads it.
    """
    try:
        return _clean(value, field.kind, field)
    except (LookupError, ValueError) as wanted:
        if isinstance(value, str) and not isinstance(parsed := literal(value), str):
            return checked(name, parsed, field)
        if isinstance(wanted, LookupError):
            raise ValueError(unknown(name, value, wanted.args[0])) from None
        raise ValueError(f"{name} must be {wanted}; got {value!r}") from None


def _clean(value: Any, kind: Any, field: Field) -> Any:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        for part in parts:
            with suppress(LookupError, ValueError):
                return _clean(value, part, field)
        words = [word for part in parts if typing.get_origin(part) is Literal for word in typing.get_args(part)]
        try:  # This raises again. An error kept from the loop would form a cycle that holds the caller's frames.
            return _clean(value, parts[0], field)
        except ValueError as wanted:
            raise ValueError(", or ".join(map(str, [wanted, *words]))) from None
    if origin is Literal:
        if value not in parts:
            raise LookupError(list(map(str, parts)))
    elif origin in (tuple, list):
        return origin(_items(value, parts if origin is tuple else (*parts, ...), field))
    elif kind in (int, float):
        return _number(value, kind, field)
    elif kind is not Any and not isinstance(value, origin or kind):
        raise ValueError({bool: "true or false", str: "text"}.get(kind, f"a {(origin or kind).__name__}"))
    return value


def _items(value: Any, parts: tuple[Any, ...], field: Field) -> list[Any]:
    if isinstance(value, str):  # In a,b and [a, b] the names need no quotes.
        value = [name for item in value.strip().strip("[]()").split(",") if (name := item.strip().strip("'\""))]
    items = list(value) if isinstance(value, list | tuple) else [value]
    if parts[-1] is not ...:
        if len(items) != len(parts):
            raise ValueError(f"a list of {len(parts)} values")
        return [_clean(item, part, field) for item, part in zip(items, parts, strict=True)]
    if typing.get_origin(parts[0]) is tuple and items and not isinstance(items[0], list | tuple):
        items = [items]  # (16,8,4) is a list of one tuple.
    if len(items) > MOST_ITEMS:
        raise ValueError(f"a list of at most {MOST_ITEMS} values")
    return [_clean(item, parts[0], field) for item in items]


def _number(value: Any, kind: type, field: Field) -> Any:
    least, most = max(field.least, -(2**63)) if kind is int else field.least, field.most
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number: Any = value
        within = least <= number <= most and abs(number) < (2**63 if kind is int else 1e308)
        if within and not (field.above and number == least) and (kind is float or number == int(number)):
            return kind(number)
    wanted = "a whole number" if kind is int else "a number"
    if field.least > -math.inf:
        wanted += f" {'above' if field.above else 'from'} {least:,.15g}"
    if most < math.inf:
        wanted += f" up to {most:,.15g}"
    raise ValueError(wanted + (", with no commas, as in 1000, 1_000 or 1e3" if "," in str(value) else ""))


def as_typed(value: Any) -> str:
    """Return a value as one would type it after `--set`."""
    if isinstance(value, list | tuple):
        return ",".join(f"({as_typed(x)})" if isinstance(x, list | tuple) else as_typed(x) for x in value)
    return str(value).lower().removesuffix(".0") if isinstance(value, bool | float) else str(value)
