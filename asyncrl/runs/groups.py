"""The runs of an experiment, in groups that differ only in their seeds, each named by what sets it apart."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from asyncrl.runs.folder import SETTINGS, read_run, runs_in
from asyncrl.runs.plain import Lost
from asyncrl.runs.toml import read_settings
from asyncrl.settings.fields import as_typed
from asyncrl.settings.schedules import SUFFIX, scheduled

Described = dict[str, str]
# These change nothing that is learnt.
IGNORED = (
    "seed default_target log_seconds log_steps checkpoint_seconds checkpoint_steps tensorboard wandb save_replay "
    "max_restarts stall_limit pin eval_episodes"
)
FAMILY = ("env", "algo", "preset")  # Each of these brings many other values with it.
LONGEST = 40  # A label shows this many characters of a value, if that tells it apart.


def grouped(paths: Iterable[Path]) -> dict[str, list[Path]]:
    """Return the run folders in and below the `paths`, by the label of their group."""
    runs: dict[Path, Path] = {}
    for path in paths:
        if not (found := runs_in(path)):
            raise FileNotFoundError(f"{path} holds no run")
        runs |= {run.resolve(): run for run in found}
    groups: dict[tuple[tuple[str, str], ...], list[Path]] = {}
    for run in runs.values():
        groups.setdefault(tuple(sorted(_described(run).items())), []).append(run)
    return dict(zip(_labels([dict(key) for key in groups]), groups.values(), strict=True))


def _described(run: Path) -> Described:
    has_file = (run / SETTINGS).exists()
    settings = read_settings(run / SETTINGS) if has_file else read_run(run, "latest")["settings"]
    settings |= scheduled(settings)
    digest = settings.pop("env_digest", "")
    settings["env"] = settings.get("env") or f"unnamed {digest[:6] or run.parent.name}"
    wrappers = zip(settings.get("wrappers", ()), settings.pop("wrapper_kwargs", ()), strict=False)
    settings |= {str(name).rpartition(":")[2]: kwargs for name, kwargs in wrappers}
    found: Described = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            prefix = "" if key == "env_kwargs" and not value.keys() & settings.keys() else f"{key}."
            found |= {f"{prefix}{name}": _text(item) for name, item in value.items()}
        elif key not in IGNORED.split() and not key.endswith(SUFFIX) and value is not None:
            found[key] = _text(value)
    return found


def _text(value: Any) -> str:
    if isinstance(value, Lost):
        return "(not stored)"
    return re.sub(r"[^,]*/(?=[^/]*\.py:)", "", as_typed(value))  # A file's folder is left out.


def _differing(groups: Sequence[Described]) -> list[str]:
    return [key for key in sorted({key for each in groups for key in each}) if len({x.get(key) for x in groups}) > 1]


def _labels(groups: Sequence[Described]) -> list[str]:
    """A label has the env and the algorithm where those differ, and what differs among the runs that share them."""

    def relatives(own: Described, keys: Sequence[str]) -> list[Described]:
        return [each for each in groups if all(each.get(key) == own.get(key) for key in keys)]

    def label(own: Described, longest: int | None) -> str:
        keys = [key for key in FAMILY[:2] if key in _differing(groups)]
        keys += ["preset"] * ("preset" in _differing(relatives(own, FAMILY[:2])))
        keys += _differing(relatives(own, FAMILY))
        values = (own.get(key) or "none" for key in keys or FAMILY[:2])
        shown = (x if longest is None or len(x) <= longest else f"…{x[-longest:]}" for x in values)
        return " ".join(f"{key}={value}" for key, value in zip(keys or FAMILY[:2], shown, strict=True))

    for longest in (LONGEST, None):
        if len(set(labels := [label(own, longest) for own in groups])) == len(groups):
            return labels
    return [f"{text} ({number})" for number, text in enumerate(labels, 1)]
