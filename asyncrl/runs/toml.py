"""Settings as TOML."""

import json
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from asyncrl.core.log import logger
from asyncrl.runs.local import located, portable
from asyncrl.runs.migrations import from_config, with_present_keys
from asyncrl.runs.plain import decode, encode, is_plain
from asyncrl.settings.resolve import is_stored


def read_settings(path: Path) -> dict[str, Any]:
    """Read the file that `--config` names, which may be a run's own."""
    return from_config(_read(path))


def _read(path: Path) -> dict[str, Any]:
    try:
        lines = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        return located(lines, path.parent) if is_stored(lines) else {name: decode(x) for name, x in lines.items()}
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text, which TOML must be: save it as UTF-8") from None
    except (OSError, ValueError, TypeError, LookupError, SyntaxError) as error:
        raise ValueError(f"{path}: {getattr(error, 'strerror', error)}") from None


def _toml(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_toml(key)} = {_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return repr(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False)


def _untupled(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _untupled(item) for key, item in value.items()}
    return [_untupled(item) for item in value] if type(value) in (list, tuple) else value


def to_toml(settings: dict[str, Any], folder: Path) -> str:
    """An env is given its arguments exactly as they were; for any other setting a list is as good as a tuple."""
    stored = {name: value for name, value in portable(settings, folder).items() if value is not None}
    exact = {name: encode(_untupled(x)) if is_plain(x) else x for name, x in stored.items()}
    return "".join(f"{name} = {_toml(value)}\n" for name, value in exact.items())


def edits(path: Path, saved: Mapping[str, Any], *, announce: bool) -> dict[str, Any]:
    """Return what a run's settings.toml says that its checkpoint does not. A deleted line changes only a limit."""

    def same(a: Any, b: Any) -> bool:
        return _toml(encode(_untupled(a))) == _toml(encode(_untupled(b)))

    if not path.exists():
        return {}
    lines = _read(path)
    written = {"target_return": None, "time_limit": None, **with_present_keys(lines)}
    changed = {name: value for name, value in written.items() if not same(value, saved.get(name))}
    if isinstance(kwargs := changed.get("env_kwargs"), dict):  # the untouched ones keep their tuples
        before = saved["env_kwargs"]
        changed["env_kwargs"] = {k: before[k] if k in before and same(v, before[k]) else v for k, v in kwargs.items()}
    deleted = [name for name, value in saved.items() if name not in written and value is not None]
    if announce and changed:
        logger.info(f"{path.name} has been edited; taking its {', '.join(changed)}")
    if announce and deleted and is_stored(lines):
        logger.info(f"{path.name} has no line for {', '.join(deleted)}; keeping the run's value")
    return changed
