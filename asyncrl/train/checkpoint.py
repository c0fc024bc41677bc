"""The checkpoint file. docs/runs.md describes the format."""

import io
import os
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

FORMAT = 1
KEYS = {"format", "settings", "spaces", "own_model", "agent", "monitor", "restarts", "best"}
Checkpoint = dict[str, Any]


def write_atomically(path: Path, data: bytes) -> None:
    """Whatever happens, `path` holds either its old contents or all of the new."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise OSError(error.errno, f"could not write {path}, which is as it was: {error.strerror}") from None


def save(path: Path, checkpoint: Checkpoint) -> None:
    buffer = io.BytesIO()
    torch.save({"format": FORMAT, **checkpoint}, buffer)
    write_atomically(path, buffer.getvalue())


def read(path: Path) -> Checkpoint:
    if not path.is_file():
        raise FileNotFoundError(f"there is no checkpoint {path}")
    data = path.read_bytes()
    try:
        if damaged := zipfile.ZipFile(io.BytesIO(data)).testzip():  # torch does not look at the checksums
            raise ValueError(f"{damaged} fails its checksum")
        checkpoint = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        newer = checkpoint["format"] > FORMAT
        if not newer and (missing := KEYS - set(checkpoint)):
            raise KeyError(*sorted(missing))
    except Exception as error:
        raise OSError(f"{path} is damaged, or is not an asyncrl checkpoint: {error!r:.200}") from None
    if newer:
        raise OSError(f"{path} has format {checkpoint['format']}, and this asyncrl reads up to {FORMAT}: upgrade it")
    return checkpoint
