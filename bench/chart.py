"""The README's chart."""

from collections.abc import Sequence
from pathlib import Path

from bench.harness import Table, figure


def draw(tables: Sequence[Table], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    chart = Figure(figsize=(8, 6.2), layout="constrained")
    panels = chart.subplots(len(tables), height_ratios=[len(table.rows) for table in tables])
    for table, panel in zip(tables, panels, strict=True):
        names = sorted(table.rows, key=table.median)
        colours = ["#1f6feb" if "asyncrl" in name else "#d0d7de" if "bare" in name else "#8c959f" for name in names]
        labels = ["bare: no transport" if name == "bare" else name for name in names]
        panel.bar_label(panel.barh(labels, list(map(table.median, names)), color=colours), fmt=figure, padding=3)
        panel.set_title(table.title, loc="left", fontweight="bold", fontsize=10)
        panel.set_xticks([])
        panel.margins(x=0.13, y=0.02)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        chart.savefig(path, metadata={"Date": None})
    print(f"\nThe chart is in {path}.")
