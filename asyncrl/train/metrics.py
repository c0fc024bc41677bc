"""Reading metrics.jsonl."""

import json
from pathlib import Path
from typing import Any


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """A last line that a kill cut short is left out."""
    lines, rows = path.read_text(encoding="utf-8-sig", errors="replace").split("\n"), []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                rows.append({"steps": (row := json.loads(line))["steps"], **row})
        except (ValueError, LookupError, TypeError):
            if number < len(lines):
                raise OSError(f"{path}, line {number}, is not a row of metrics: {line[:60]!r}") from None
    return rows
