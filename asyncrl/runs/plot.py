"""Learning curves from run folders."""

from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from asyncrl.core.checks import unknown
from asyncrl.runs.folder import METRICS
from asyncrl.runs.groups import grouped
from asyncrl.runs.intervals import margin
from asyncrl.runs.metrics import headlines, read_metrics

Curves = dict[str, np.ndarray]  # by key: [points, 2]
MOST_POINTS = 4000
BAND = "mean and 95% confidence interval (Student's t)"


def curves_of(path: Path, x: str) -> Curves:
    """Read each metric's curve. One with too many points has its neighbours averaged."""
    points: dict[str, array[float]] = {}
    for row in read_metrics(path):
        for key, y in row.items():
            at = row.get("eval_steps", row[x]) if (key, x) == ("eval_return", "steps") else row.get(x)
            points.setdefault(key, array("d")).extend((at, y) if isinstance(y, int | float) and at is not None else ())
    if not points:
        raise ValueError(f"{path} has no rows yet")
    return {key: _thinned(np.reshape(own, (-1, 2))) for key, own in points.items()}


def _thinned(curve: np.ndarray) -> np.ndarray:
    return (
        np.array([part.mean(0) for part in np.array_split(curve, MOST_POINTS)]) if len(curve) > MOST_POINTS else curve
    )


def experiments(paths: Sequence[Path], x: str) -> dict[str, list[Curves]]:
    """Return the runs' curves by label. Runs that differ only in their seed share one."""
    found = {}
    for label, runs in grouped(paths).items():
        seeds = f" ({len(runs)} seeds)" if len(runs) > 1 else ""
        found[label + seeds] = [curves_of(run / METRICS, x) for run in runs]
    return found


def band(runs: list[Curves], y: str) -> tuple[np.ndarray, np.ndarray] | None:
    """A common axis, and each run's values on it. A run that stopped early keeps its last value."""
    curves = [run[y] for run in runs if len(run.get(y, ()))]
    if not curves:
        return None
    axis = np.unique(np.concatenate([curve[:, 0] for curve in curves]))
    return axis, np.array([np.interp(axis, *curve.T) for curve in curves])


def draw(paths: Sequence[Path], x: str, keys: Sequence[str] | None) -> Any:
    """Draw a panel for each key, with the mean over each group's seeds, and its confidence interval as a band."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ValueError("plots need matplotlib: pip install matplotlib") from None
    groups = experiments(paths, x)
    known = list(dict.fromkeys(key for runs in groups.values() for curves in runs for key in curves))
    keys = keys or ["mean_return", *(key for key in known if key == "eval_return"), *headlines(known)]
    figure = Figure(figsize=(7, 1 + 2.5 * len(keys)), layout="constrained")
    for key, panel in zip(keys, figure.subplots(len(keys), squeeze=False, sharex=True)[:, 0], strict=True):
        if key not in known:
            raise ValueError(unknown("metric", key, known))
        lines, title = {}, None
        for label, runs in groups.items():
            if found := band(runs, key):
                axis, values = found
                (lines[label],) = panel.plot(axis, values.mean(0), marker="." if len(axis) < 3 else None)
                if len(values) > 1:
                    centre, half, title = values.mean(0), margin(values), BAND
                    panel.fill_between(
                        axis, centre - half, centre + half, color=lines[label].get_color(), alpha=0.2, lw=0
                    )
        panel.set_ylabel(key, parse_math=False)  # a name with $ in it is text, not a formula
        panel.grid(alpha=0.3)
        for text in panel.legend(lines.values(), lines, title=title).get_texts() if lines else ():
            text.set_parse_math(False)
    panel.set_xlabel(x)
    return figure
