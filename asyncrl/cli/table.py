"""The table of an experiment's scores, with a row for each group of seeds."""

import csv
import io
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from asyncrl.cli.progress import score
from asyncrl.runs import intervals

Row = dict[str, Any]
NOTE = "The intervals are 95% over the seeds: Student's t for the mean, and a bootstrap for the interquartile mean."


def group_row(label: str, runs: Sequence[Mapping[str, Any]]) -> Row:
    row: Row = {"group": label}
    for name, estimate in (("mean", intervals.mean), ("iqm", intervals.interquartile_mean)):
        row |= zip((name, f"{name}_low", f"{name}_high"), estimate([run["mean_return"] for run in runs]), strict=True)
    steps, seconds = (statistics.fmean(run[name] for run in runs) for name in ("steps", "seconds"))
    return row | {"seeds": len(runs), "steps": round(steps), "seconds": seconds}


def aligned(lines: Sequence[Sequence[str]]) -> str:
    """Lay out cells in columns. No cell can break its line, or steer a terminal."""
    lines = [[cell if cell.isprintable() else repr(cell)[1:-1] for cell in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def as_text(rows: Sequence[Row]) -> str:
    def estimate(row: Row, name: str) -> str:
        low, high = row[f"{name}_low"], row[f"{name}_high"]
        return score(row[name]) + ("" if low is None else f" [{score(low)}, {score(high)}]")

    lines = [("group", "mean return", "interquartile mean", "seeds", "steps", "seconds")]
    for row in rows:
        counts = str(row["seeds"]), f"{row['steps']:,}", f"{row['seconds']:,.1f}"
        lines.append((row["group"], estimate(row, "mean"), estimate(row, "iqm"), *counts))
    return f"{aligned(lines)}\n{NOTE}"


def as_csv(rows: Sequence[Row]) -> str:
    """A label that a spreadsheet would take for a formula gets an apostrophe in front."""
    writer = csv.DictWriter(file := io.StringIO(), list(rows[0]), lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    for row in rows:
        writer.writerow(row | {"group": "'" * row["group"].lstrip().startswith(tuple("=+-@")) + row["group"]})
    return file.getvalue().rstrip("\n")
