"""A run's replay memories on disk, where they wait for a resume or a restart. Each process has a file of its own."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from asyncrl.learning.replay_parts import divided
from asyncrl.runs import checkpoint
from asyncrl.runs.folder import replay_path
from asyncrl.runs.migrations import from_first_replay
from asyncrl.train.league import League
from asyncrl.train.resuming import task_of
from asyncrl.train.setup import Setup


class ReplayFiles(NamedTuple):
    """Without a `folder`, nothing is kept."""

    setup: Setup
    folder: Path | None

    def _paths(self) -> list[Path]:
        found = self.folder.glob("replay*.pt") if self.folder else ()
        return sorted(path for path in found if path.stem.removeprefix("replay").lstrip("-0123456789") == "")

    def _read(self, path: Path) -> list[dict]:
        memories = checkpoint.read_tensors(path)
        for index, saved in enumerate(memories):
            if "task" not in saved:
                assert self.setup.resumed
                before = self.setup.resumed["settings"]
                if before["clip_rewards"] and not self.setup.settings["clip_rewards"]:
                    raise ValueError(f"{path} does not fit this run (its rewards are clipped); remove it")
                memories[index] = from_first_replay(saved, self.setup.envs.frame_stack) | {
                    "task": repr(task_of(before))
                }
        return memories

    def divide(self, bounds: Sequence[int]) -> None:
        """Make one file for each process, out of those that another number of processes has left."""
        if not (self.folder and (paths := self._paths())):
            return
        wanted = [replay_path(self.folder, index) for index in range(len(bounds) - 1)]
        if set(paths) != set(wanted):
            parts = zip(*(divided(each, bounds) for each in zip(*map(self._read, paths), strict=True)), strict=True)
            for path, memories in reversed(list(zip(wanted, parts, strict=True))):
                checkpoint.save_tensors(path, list(memories))
            for path in set(paths) - set(wanted):
                path.unlink()

    def restore(self, league: League) -> None:
        if not (
            self.folder and league.place.steps and (path := replay_path(self.folder, league.place.number)).exists()
        ):
            return
        memories = self._read(path)
        try:
            for replay, saved in zip(league.replays, memories, strict=True):
                if saved["task"] != repr(task_of(self.setup.settings)):
                    warnings.warn(f"{path} is not restored, since the envs have changed", stacklevel=2)
                    return
                with league.device.working():
                    replay.restore(saved)
        except ValueError as error:
            raise ValueError(f"{path} does not fit this run ({error}); remove it to start with no replay") from None

    def save(self, league: League) -> None:
        if self.folder and self.folder.exists():
            with league.device.working():
                memories = [replay.state() | {"task": repr(task_of(self.setup.settings))} for replay in league.replays]
            checkpoint.save_tensors(replay_path(self.folder, league.place.number), memories)
