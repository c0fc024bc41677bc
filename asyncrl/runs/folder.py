"""The run folder: settings, metrics, and the latest and best checkpoints."""

import fcntl
import json
import os
import shutil
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from asyncrl.core.checks import unknown
from asyncrl.runs import checkpoint
from asyncrl.runs.checkpoint import NO_BEST, Checkpoint, write_atomically
from asyncrl.runs.metrics import Row, cut_after
from asyncrl.runs.teams import selected
from asyncrl.runs.toml import to_toml
from asyncrl.runs.tracking import WandbRecord
from asyncrl.settings.fields import Settings

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

PathLike = str | os.PathLike[str]
FILES = LATEST, BEST, SETTINGS, METRICS = "latest.pt", "best.pt", "settings.toml", "metrics.jsonl"
NOTES = "notes.txt"
_held: set[Path] = set()  # a POSIX lock does not keep out its own process


def holds_run(path: Path) -> bool:
    return any((path / name).exists() for name in FILES)


def runs_in(path: Path) -> list[Path]:
    """Return the run folder itself, or all those in the tree below it."""
    if holds_run(path):
        return [path]
    folders = sorted(inner for inner in path.glob("*") if inner.is_dir())
    return [run for inner in folders for run in (runs_in(inner) if holds_run(inner) or not inner.is_symlink() else ())]


def checkpoint_path(run: PathLike, which: str) -> Path:
    """`run` is a run folder, or a checkpoint file."""
    if which not in ("best", "latest"):
        raise ValueError(unknown("checkpoint", which, ("best", "latest")))
    path = Path(run)
    best = which == "best" and (path / BEST).exists()  # a run killed before its first periodic save has none
    return path if path.is_file() else path / (BEST if best else LATEST)


def read_run(run: PathLike, which: str) -> Checkpoint:
    """RUN@NAME is one team or one snapshot of a run. The latest checkpoint has the newest snapshots."""
    whole, _, name = os.fspath(run).rpartition("@")
    if whole and "/" not in name and not os.path.exists(run):
        return selected(read_run(whole, "latest" if name.startswith("step-") else which), name)
    return checkpoint.read(checkpoint_path(run, which))


class RunFolder:
    """Takes the folder for this process alone. Nothing of the run is written until `begin`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._key = path.resolve()
        self._made = not path.exists()
        self._board: SummaryWriter | None = None
        self._row_start = 0
        self.record: WandbRecord | None = None
        self.notes: list[str] = []  # What the run has chosen, and why.
        self.source: Path | None = None  # The run whose checkpoint this one goes on from.
        if self._key in _held:
            raise FileExistsError(f"another run is writing to {path}")
        path.mkdir(parents=True, exist_ok=True)
        # lockf, not flock: workers do not inherit it, so it goes the moment that this process does.
        self._lock = (path / ".lock").open("w")
        try:
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            self._lock.close()
            raise FileExistsError(f"another run is writing to {path}") from None
        _held.add(self._key)

    def begin(self, state: Checkpoint) -> None:
        """In a new folder the checkpoint comes first, so that one that holds a run can always be resumed. In an old
        one it comes last, since settings that were older than it would read as an edit."""
        steps = state["monitor"]["steps"]
        if state["best"] == NO_BEST and (self.path / BEST).exists():  # That one is the best at an earlier task.
            (self.path / BEST).rename(self.path / f"best-{steps}.pt")
        if fresh := not holds_run(self.path):
            checkpoint.save(self.path / LATEST, state)
        self.write_settings(state["settings"])
        if not fresh:
            checkpoint.save(self.path / LATEST, state)
        if self.source and (self.source / METRICS).exists():
            shutil.copyfile(self.source / METRICS, self.path / METRICS)
        cut_after(self.path / METRICS, steps)
        with (self.path / NOTES).open("a", encoding="utf-8") as file:
            file.writelines(f"step {steps:,}: {line}\n" for line in self.notes)
        if state["settings"]["tensorboard"]:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(self.path / "tensorboard", purge_step=steps + 1)
        if self.record:
            self.record.begin(state["settings"])

    def write_settings(self, settings: Settings) -> None:
        write_atomically(self.path / SETTINGS, lambda file: file.write(to_toml(settings, self.path).encode()))

    def log(self, row: Row, news: Row | None = None) -> None:
        """Append a row, or replace the last one by a row that has gained the metrics in `news`."""
        try:
            with (self.path / METRICS).open("a") as file:
                self._row_start = file.truncate(self._row_start) if news else file.tell()
                file.write(json.dumps(row) + "\n")
        except OSError as error:
            raise OSError(error.errno, f"could not write {self.path / METRICS}: {error.strerror}") from None
        news = news or row
        steps = news.get("eval_steps", row["steps"])
        for name, value in news.items():
            if self._board and value is not None:
                self._board.add_scalar(name, value, steps)
        if self.record:
            self.record.log(news | {"steps": steps})

    def save(self, name: str, state: Checkpoint) -> None:
        checkpoint.save(self.path / name, state)

    def close(self) -> None:
        if self._board:
            self._board.close()
        if self._made and not holds_run(self.path):
            with suppress(OSError):
                (self.path / ".lock").unlink()
                self.path.rmdir()
        self._lock.close()
        _held.discard(self._key)


def open_run(
    out: PathLike | None, resume: PathLike | bool | None, launch: str, cleanup: ExitStack, *, writes: bool
) -> tuple[Path | None, RunFolder | None, Checkpoint | None]:
    """Return the run's path, the folder if this rank `writes` it, and the checkpoint to resume from.

    The rank that writes also decides whether it may. A folder that carries the mark `launch` is resumed unasked.
    """
    if resume is not None and not isinstance(resume, bool):
        source = Path(resume)
        if not (source.is_file() or holds_run(source)):
            raise FileNotFoundError(f"{resume} holds no run to resume")
        if source.is_file() or (out and Path(out).resolve() != source.resolve()):
            return _branch(checkpoint_path(source, "latest"), out, launch, cleanup, writes)
        out = resume
    if not out:
        if resume:
            raise ValueError("resuming needs the run's folder")
        return None, None, None
    path = Path(out)
    folder = cleanup.enter_context(closing(RunFolder(path))) if writes else None
    if not holds_run(path):
        return path, folder, None
    saved = checkpoint.read(path / LATEST) if resume or launch else None
    if not resume and (not saved or (writes and saved["launch"] != launch)):
        raise FileExistsError(f"{path} holds another run: resume it, or choose another folder")
    return path, folder, saved


def _branch(
    file: Path, out: PathLike | None, launch: str, cleanup: ExitStack, writes: bool
) -> tuple[Path | None, RunFolder | None, Checkpoint]:
    """Go on from a checkpoint in a new folder, and leave its own as it is."""
    saved = checkpoint.read(file)
    if not (saved["monitor"]["steps"] or saved["agent"]["optimizer"]):
        raise ValueError(f"{file} holds a policy and no run to resume: start a new run from it with init")
    path, folder, restarted = open_run(out, False, launch, cleanup, writes=writes)
    if restarted:
        return path, folder, restarted
    if folder:
        folder.source = file.parent
        # The replay memory is that of the run's end, which an earlier checkpoint has not seen.
        for replay in file.parent.glob("replay*.pt") if file.name == LATEST else ():
            shutil.copyfile(replay, folder.path / replay.name)
    return path, folder, saved | {"best": NO_BEST}
