"""What a stored run leaves on the machine that wrote it, in the user's state folder.

Stored settings name a file relative to the run folder, as "./PATH". A small record has the full path, so a run that
has been moved still finds the file. A private key signs each checkpoint, which marks the run as this user's own.
"""

import hashlib
import hmac
import json
import os
import re
import secrets
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Literal, TypeAlias

from asyncrl.runs.plain import decode, encode, is_plain
from asyncrl.runs.redaction import redacted
from asyncrl.settings.fields import Settings
from asyncrl.settings.schema import ARGUMENTS

NAMES = ("env", "eval_env", "wrappers", "algo", "model", "players")  # These settings name code, or another run.
RECORD = "local_record"
Owner: TypeAlias = Literal["own", "moved", "other"]  # "moved" is this user's own run, in another folder by now.


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


def task_digest(description: str) -> str:
    """Mark a replay file's envs in a way that outlasts a move of their files."""
    return digest(re.sub(r"'/[^']*/", "'", description))


def portable(settings: Settings, folder: Path) -> Settings:
    """Return the settings as plain values with no absolute path and no secret, to be stored in `folder`."""
    home, paths = os.path.abspath(folder), {}

    def shortened(path: str) -> str:
        if not os.path.isabs(path):
            return path
        short = _relative(path, home)
        paths[short] = path
        return short

    plain = {key: x if is_plain(x) and key not in ARGUMENTS else encode(x) for key, x in redacted(settings).items()}
    stored = _with_paths(plain, shortened)
    if not paths:
        return stored
    sources = {short: _sources_beside(path) for short, path in paths.items() if ".py:" in short}
    _keep(f"{digest(paths)}.json", json.dumps({"paths": paths, "sources": sources}), replace=True)
    return stored | {RECORD: digest(paths)}


def located(stored: Settings, folder: Path) -> Settings:
    """Return the settings that `portable` stored, now that they are in `folder`."""
    originals = _record_of(stored).get("paths", {})
    found = _with_paths(stored, lambda name: _place_of(name, folder, originals))
    return {key: decode(value) for key, value in found.items() if key != RECORD}


def signature(entries: object, folder: Path) -> tuple[str, str]:
    """Sign a checkpoint's plain entries, and the folder that it is written to."""
    if not _key():
        _keep("key", secrets.token_hex(32), replace=False)
    return _signed(entries), _signed(os.path.realpath(folder))


def owner_of(entries: object, signed: object, stored: Settings, folder: Path) -> Owner:
    """A run is the user's own if their key signed it, and each Python file that it names is the one that it ran."""
    record = _record_of(stored)
    if not (_key() and isinstance(signed, tuple) and signed[0] == _signed(entries)) or (
        RECORD in stored and not record
    ):
        return "other"
    for short, sources in record.get("sources", {}).items():
        original, place = record["paths"][short], _place_of(short, folder, record["paths"])
        if place != original and _sources_beside(place) not in (sources, _sources_beside(original)):
            return "other"
    return "own" if signed[1] == _signed(os.path.realpath(folder)) else "moved"


def _place_of(name: str, folder: Path, originals: dict[str, str]) -> str:
    if not name.startswith("./"):
        return name
    beside = os.path.abspath(folder / name)
    # Only the record knows where distant data is. Without it the path is asked for, since a wrong one may go unnoticed.
    original = originals.get(name, "" if name.startswith("./elsewhere-") and ".py:" not in name else beside)
    # A project that was copied runs its own code, and goes on reading the same data.
    places = (beside, original) if ".py:" in name else (original, beside)
    return next((place for place in places if os.path.exists(_file_of(place))), original)


def _sources_beside(name: str) -> str:
    """A file may import its neighbours, so a copy of it is the same code only if they are too."""
    with suppress(OSError):
        return digest([(file.name, file.read_bytes()) for file in sorted(_file_of(name).parent.glob("*.py"))])
    return name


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


def _state_file(name: str) -> Path:
    state = os.environ.get("XDG_STATE_HOME", "")
    return Path(state if os.path.isabs(state) else os.path.expanduser("~/.local/state"), "asyncrl", name)


def _keep(name: str, text: str, *, replace: bool) -> None:
    """Where the home cannot be written, the run goes on, and the user later names its code again."""
    path, partial = _state_file(name), _state_file(f".{secrets.token_hex(8)}")
    with suppress(OSError), ExitStack() as cleanup:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        partial.touch(0o600)
        cleanup.callback(partial.unlink, missing_ok=True)
        partial.write_text(text)
        (os.replace if replace else os.link)(partial, path)  # Of runs that start together, the first one's key stays.


def _kept(name: str) -> str:
    with suppress(OSError):
        return _state_file(name).read_text()
    return ""


def _key() -> bytes:
    return _kept("key").encode()


def _signed(value: object) -> str:
    return hmac.new(key, repr(value).encode(), "sha256").hexdigest() if (key := _key()) else ""


def _record_of(stored: Settings) -> dict[str, Any]:
    name = str(stored.get(RECORD, ""))
    return json.loads((name.isalnum() and _kept(f"{name}.json")) or "{}")
