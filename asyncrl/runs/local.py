"""What a stored run leaves on the machine that wrote it.

Stored settings name a file relative to the run folder, as "./PATH". Where it was in full is in a small record under
the user's state folder, so a run that has been moved still finds it.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from asyncrl.runs.plain import decode, encode, is_plain
from asyncrl.settings.fields import Settings

NAMES = ("env", "wrappers", "algo", "model", "players")  # These settings name code, or another run.
RECORD = "local_record"


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


def task_digest(description: str) -> str:
    """Mark a replay file's envs in a way that outlasts a move of their files."""
    return digest(re.sub(r"'/[^']*/", "'", description))


def portable(settings: Settings, folder: Path) -> Settings:
    """Return the settings as plain values with no absolute path, to be stored in `folder`."""
    home, paths = os.path.abspath(folder), {}

    def shortened(path: str) -> str:
        if not os.path.isabs(path):
            return path
        short = _relative(path, home)
        paths[short] = path
        return short

    plain = {
        key: value if is_plain(value) and key != "env_kwargs" else encode(value) for key, value in settings.items()
    }
    stored = _with_paths(plain, shortened)
    return stored | {RECORD: _write_record({"folder": home, "paths": paths})} if paths else stored


def located(stored: Settings, folder: Path) -> Settings:
    """Return the settings that `portable` stored, now that they are in `folder`."""
    originals = _read_record(stored).get("paths", {})

    def found(short: str) -> str:
        if not short.startswith("./"):
            return short
        beside = os.path.abspath(folder / short)
        original = originals.get(short, beside)
        # A project that was copied runs its own code, and goes on reading the same data.
        places = (beside, original) if ".py:" in short else (original, beside)
        return next((place for place in places if _file_of(place).exists()), original)

    return {key: decode(value) for key, value in _with_paths(stored, found).items() if key != RECORD}


def _relative(path: str, folder: str) -> str:
    """A way that leads through the root, or past the user's name, would spell out the machine's folders."""
    common = Path(os.path.commonpath([path, folder]))
    if common == common.parent or common in Path(os.path.expanduser("~")).parents:
        return f"./elsewhere-{digest(os.path.dirname(path))[:8]}/{os.path.basename(path)}"
    return f"./{os.path.relpath(path, folder)}"


def _file_of(name: str) -> Path:
    return Path(name if os.path.exists(name) else re.sub(r"(?<=\.py):[^/]*$|@[^/]*$", "", name))


def _with_paths(encoded: Settings, change: Callable[[str], str]) -> Settings:
    def visit(value: Any, is_path: bool) -> Any:
        if isinstance(value, dict):
            return {key: visit(item, is_path or key == "$path") for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(visit(item, is_path) for item in value)
        return change(value) if is_path and isinstance(value, str) else value

    return {key: visit(value, key in NAMES) for key, value in encoded.items()}


def _records() -> Path:
    state = os.environ.get("XDG_STATE_HOME", "")
    return Path(state if os.path.isabs(state) else os.path.expanduser("~/.local/state"), "asyncrl")


def _write_record(record: dict[str, Any]) -> str:
    name = digest(record)
    partial = _records() / f".{name}.{os.getpid()}"
    with suppress(OSError):  # Without a record, the user names the files again.
        partial.parent.mkdir(0o700, parents=True, exist_ok=True)
        partial.write_text(json.dumps(record))
        partial.replace(partial.with_name(f"{name}.json"))
    return name


def _read_record(stored: Settings) -> dict[str, Any]:
    name = str(stored.get(RECORD, ""))
    with suppress(OSError, ValueError):
        return json.loads((_records() / f"{name}.json").read_text()) if name.isalnum() else {}
    return {}
