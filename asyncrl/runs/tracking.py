"""A run's record in Weights & Biases."""

import importlib.util
import secrets
import sys
from pathlib import Path
from typing import Any

from asyncrl.runs.checkpoint import write_atomically
from asyncrl.runs.metrics import Row
from asyncrl.runs.plain import encode, is_plain
from asyncrl.runs.redaction import redacted, secrets_in
from asyncrl.settings.fields import Settings


class WandbRecord:
    """The run folder keeps the record's id, so a resumed run continues it. W&B's own variables choose the account."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._run: Any = None
        self._owns_service = "wandb" not in sys.modules  # Otherwise the host may rely on its process and its login.
        self._hosts_error = sys.exception()

    def begin(self, settings: Settings) -> None:
        """This starts threads and a process, so it comes after the workers are forked."""
        import wandb

        id_file = self._folder / "wandb-id"
        if not id_file.exists():
            write_atomically(id_file, lambda file: file.write(secrets.token_hex(8).encode()))
        # W&B's metadata has the command line. Passing False would override the user's own variable.
        private: dict[str, Any] = {"x_disable_meta": True} if secrets_in(settings) else {}
        try:
            self._run = wandb.init(
                project=None if settings["wandb"] is True else settings["wandb"],
                id=id_file.read_text().strip(),
                name=self._folder.resolve().name,
                dir=self._folder,
                resume="allow",
                reinit="create_new",  # A record that the host has open stays open.
                settings=wandb.Settings(console="off", **private),
            )
        except wandb.Error as error:
            raise OSError(f"Weights & Biases could not start a record: {error}") from None
        config = {name: value if is_plain(value) else encode(value) for name, value in redacted(settings).items()}
        self._run.config.update(config, allow_val_change=True)
        # W&B's own step may only rise, and a resumed run goes back to its checkpoint's.
        self._run.define_metric("*", step_metric="steps")

    def log(self, row: Row) -> None:
        if self._run:
            self._run.log({name: value for name, value in row.items() if value is not None})

    def close(self) -> None:
        if self._run:
            self._run.finish(exit_code=int(sys.exception() is not self._hosts_error))
        wandb = sys.modules.get("wandb")
        if wandb and self._owns_service and not wandb.setup().most_recent_active_run:
            wandb.teardown()  # Its process would otherwise outlive the run. This would end any record that is open.


def wandb_record(settings: Settings, folder: Path | None) -> WandbRecord | None:
    if not settings["wandb"]:
        return None
    if not folder:
        raise ValueError("wandb needs a run folder, which keeps the record's id: give --out, or out= in Python")
    if not importlib.util.find_spec("wandb"):
        raise ValueError("the wandb setting needs the wandb package: pip install wandb")
    return WandbRecord(folder)
