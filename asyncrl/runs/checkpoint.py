"""The checkpoint file. docs/runs.md describes the format."""

import os
import zipfile
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, NotRequired, TypeAlias, TypedDict

import torch
from torch import Tensor

from asyncrl.core.spaces import Space
from asyncrl.runs.local import Owner, located, owner_of, portable, signature
from asyncrl.runs.metrics import Progress
from asyncrl.runs.migrations import upgraded
from asyncrl.runs.plain import Lost, PlainSpace, decode, encode, space_from_plain, space_to_plain
from asyncrl.runs.redaction import redacted
from asyncrl.settings.fields import Settings
from asyncrl.settings.schema import FORMAT

NO_BEST = (-1, 0.0)  # Any row's (episodes in the mean, mean return) beats this.
AgentState: TypeAlias = dict[str, dict[str, Tensor]]  # The format names the parts "policy", "optimizer" and "tallies".


class Header(NamedTuple):
    """Every checkpoint of one call of `run` has these in common."""

    settings: Settings
    spaces: tuple[Space, Space]
    own_model: bool
    head: str
    launch: str
    more: Mapping[str, Any] = {}  # A run with teams has these further keys.
    unsaved: Collection[str] = ()  # These settings are left out, and take their defaults again.

    def entries(self) -> dict[str, Any]:
        spaces = space_to_plain(self.spaces[0]), space_to_plain(self.spaces[1])
        settings = {key: value for key, value in self.settings.items() if key not in self.unsaved}
        common = {"own_model": self.own_model, "head": self.head, "launch": self.launch}
        return {"settings": settings, "spaces": spaces, **common, **self.more}


class Team(TypedDict):
    agents: list[str]
    spaces: tuple[PlainSpace, PlainSpace]
    head: str
    settings: Settings  # These differ from the run's.


class Checkpoint(TypedDict):
    settings: Settings
    spaces: tuple[PlainSpace, PlainSpace]
    own_model: bool
    head: str
    launch: str
    agent: AgentState
    monitor: Progress
    restarts: int
    best: tuple[int, float]
    owner: NotRequired[Owner]  # `read` finds this out. A checkpoint that is made in memory is the user's own.
    left_out: NotRequired[list[str]]  # The names of the env's arguments, where a policy was saved without them.
    attributes: NotRequired[Settings]  # What a callback has done to the envs, as `Curriculum.state` gives it.
    teams: NotRequired[dict[str, Team]]  # These teams learn. `runs/teams.py` finds each one's part of `agent`.
    agents: NotRequired[tuple[str, ...]]  # These two are for an algorithm that sees a game's slots or its state.
    state_shape: NotRequired[tuple[int, ...]]


def spaces_in(saved: Checkpoint) -> tuple[Space, Space]:
    return space_from_plain(saved["spaces"][0]), space_from_plain(saved["spaces"][1])


def write_atomically(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """Whatever happens, `path` holds either its old contents or all of the new."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        with suppress(OSError):
            partial.unlink()
        cause = error if isinstance(error, OSError) else error.__context__  # torch hides a failed write
        if not isinstance(cause, OSError):
            raise
        raise OSError(cause.errno, f"could not write {path}, which is as it was: {cause.strerror}") from None


def save_tensors(path: Path, contents: object) -> None:
    write_atomically(path, lambda file: torch.save(contents, file))


def read_tensors(path: Path) -> Any:
    """Read nothing but plain values and tensors, from one version of a file that may be replaced meanwhile."""
    with path.open("rb") as file:
        try:
            if damaged := zipfile.ZipFile(file).testzip():  # torch does not look at the checksums
                raise ValueError(f"{damaged} fails its checksum")
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:
            raise _damaged(path, error) from None


def _damaged(path: Path, error: Exception) -> OSError:
    return OSError(f"{path} is damaged, or is not an asyncrl checkpoint: {error!r:.200}")


def save(path: Path, checkpoint: Checkpoint) -> None:
    stored: dict[str, Any] = {"format": FORMAT, **checkpoint, "settings": portable(checkpoint["settings"], path.parent)}
    if "attributes" in stored:
        stored["attributes"] = encode(redacted(decode(stored["attributes"])))
    if stored.pop("owner", "own") != "other":
        stored["signature"] = signature(_instructions(stored), path.parent)
    save_tensors(path, stored)


def _instructions(stored: dict[str, Any]) -> dict[str, Any]:
    """Return all that could name code, or reach it as an argument."""
    return {key: value for key, value in stored.items() if key not in ("agent", "monitor", "signature")}


def read(path: Path) -> Checkpoint:
    if not path.is_file():
        raise FileNotFoundError(f"there is no checkpoint {path}")
    saved = read_tensors(path)
    try:
        if (version := saved["format"]) in range(1, FORMAT + 1):
            owner = owner_of(_instructions(saved), saved.pop("signature", None), saved["settings"], path.parent)
            saved = upgraded(saved)
            if missing := Checkpoint.__required_keys__ - set(saved):
                raise KeyError(*sorted(missing))
            settings = located(saved["settings"], path.parent)
            settings["env_kwargs"] |= dict.fromkeys(saved.pop("left_out", ()), Lost("argument"))
            return saved | {"settings": settings, "owner": owner}
    except Exception as error:
        raise _damaged(path, error) from None
    raise OSError(f"{path} has format {version}, and this asyncrl reads up to {FORMAT}: upgrade it")
