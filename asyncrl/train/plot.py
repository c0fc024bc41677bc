"""Learning curves from run folders."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from asyncrl.core.checks import unknown
from asyncrl.train.config import read_config
from asyncrl.train.metrics import read_metrics

Rows = list[dict[str, Any]]


def experiments(paths: Sequence[Path]) -> dict[str, list[Rows]]:
    """The runs' rows by label. Runs that differ only in their seed share one."""
    groups: dict[str, list[Path]] = {}
    for path in paths:
        files = sorted(path.glob("metrics.jsonl")) or sorted(path.glob("*/metrics.jsonl"))
        if not files:
            raise FileNotFoundError(f"{path} holds no run: it has no metrics.jsonl")
        for file in files:
            settings = read_config(file.with_name("settings.toml"))
            env = settings["env"] or file.parent.parent  # an env made in Python has no name, so go by the folder
            key = repr({**settings, "env": env, "seed": None})
            groups.setdefault(key, []).append(file)
    labelled = {}
    for files in groups.values():
        names = [str(file.parent) for file in files]
        stem = os.path.commonprefix(names)  # noqa: RUF071 (a label, not a path)
        label = stem if len(names) == 1 else f"{stem}* ({len(names)} seeds)"
        labelled[label if label not in labelled else ", ".join(names)] = [read_metrics(file) for file in files]
    return labelled


def band(runs: list[Rows], x: str, y: str) -> tuple[np.ndarray, np.ndarray] | None:
    """A common axis, and each run's values on it. A run that stopped early keeps its last value."""
    curves: list[np.ndarray] = [
        np.array(points) for rows in runs if (points := [(r[x], r[y]) for r in rows if r.get(y) is not None])
    ]
    if not curves:
        return None
    axis = np.unique(np.concatenate([curve[:, 0] for curve in curves]))
    return axis, np.array([np.interp(axis, *curve.T) for curve in curves])


def draw(paths: Sequence[Path], x: str, keys: Sequence[str] | None) -> Any:
    """One panel for each key: the mean over seeds, in a band from the least to the most."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ValueError("plots need matplotlib: pip install matplotlib") from None
    groups = experiments(paths)
    known = list(dict.fromkeys(key for runs in groups.values() for rows in runs for row in rows for key in row))
    keys = keys or ["mean_return", *(key for key in known if "/" in key or key == "eval_return")]
    figure = Figure(figsize=(7, 1 + 2.5 * len(keys)), layout="constrained")
    for key, panel in zip(keys, figure.subplots(len(keys), squeeze=False, sharex=True)[:, 0], strict=True):
        if key not in known:
            raise ValueError(unknown("metric", key, known))
        lines = {}
        for label, runs in groups.items():
            if found := band(runs, x, key):
                axis, values = found
                (lines[label],) = panel.plot(axis, values.mean(0), marker="." if len(axis) < 3 else None)
                panel.fill_between(axis, values.min(0), values.max(0), color=lines[label].get_color(), alpha=0.2, lw=0)
        panel.set_ylabel(key, parse_math=False)  # a name with $ in it is text, not a formula
        panel.grid(alpha=0.3)
        for text in panel.legend(lines.values(), lines).get_texts() if lines else ():
            text.set_parse_math(False)
    panel.set_xlabel(x)
    return figure
