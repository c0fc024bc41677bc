"""The `asyncrl` command: flags in, progress and a summary out."""

from asyncrl.cli.commands import main

__all__ = ["main"]
