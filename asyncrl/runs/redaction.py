"""Keeping keys, tokens and passwords out of files, trackers and error messages."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from asyncrl.runs.plain import Lost
from asyncrl.settings.fields import Field, Settings
from asyncrl.settings.schema import ARGUMENTS, SHARED

SECRET_TEXT = re.compile(r"key|token|secret|pass(w|phrase|code)|\bpass\b|pwd|credential|authorization", re.IGNORECASE)
# `num_keys` and `max_tokens` are counts, so a number needs a name that ends in the word.
SECRET_NUMBER = re.compile(r"(key|token|secret|pass(word|wd|code))$", re.IGNORECASE)
SECRET_IN_URL = re.compile(r"://[^/@\s]*:[^/@\s]+@|[?&][\w-]*(key|token|secret|password)=", re.IGNORECASE)


def _redacted(value: Any, name: str, found: list[object]) -> Any:
    """`name` joins the keys that lead to the value. What is left out is added to `found`."""
    if isinstance(value, Mapping):
        return {key: _redacted(item, f"{name} {key}", found) for key, item in value.items()}
    if type(value) in (list, tuple, set, frozenset):
        return type(value)(_redacted(item, name, found) for item in value)
    if isinstance(value, str | bytes):
        is_secret = bool(value and (SECRET_TEXT.search(name.replace("_", " ")) or SECRET_IN_URL.search(str(value))))
    else:
        is_secret = type(value) is int and bool(SECRET_NUMBER.search(name))
    if not is_secret:
        return value
    found.append(value)
    return Lost("secret")


def redacted(values: Mapping[str, Any], found: list[object] | None = None) -> Settings:
    """Return settings, or env arguments, with `Lost` in place of each secret. Of the shared settings, only those
    arguments can hold one."""
    found = [] if found is None else found
    kept = SHARED.keys() - ARGUMENTS
    return {name: value if name in kept else _redacted(value, name, found) for name, value in values.items()}


def secrets_in(settings: Mapping[str, Any]) -> list[object]:
    redacted(settings, found := [])  # type: ignore[var-annotated]
    return found


def secret_defaults(settings: Settings, fields: Mapping[str, Field]) -> list[str]:
    """Return the keys of an algorithm's own that look secret, and need no asking for since they have their defaults."""
    return [key for key, field in fields.items() if secrets_in({key: field.default}) and settings[key] == field.default]


@contextmanager
def hidden_in_errors(settings: Mapping[str, Any]) -> Iterator[None]:
    """gymnasium, for one, quotes every argument of an env that it cannot build."""
    try:
        yield
    except Exception as raised:
        texts = [x for each in secrets_in(settings) for x in (str(each), repr(each)[1:-1]) if len(x) > 5]
        error: BaseException | None = raised
        while error and texts:
            pattern = "|".join(map(re.escape, texts))
            error.args = tuple(re.sub(pattern, "***", x) if isinstance(x, str) else x for x in error.args)
            error = error.__cause__ or error.__context__
        raise
