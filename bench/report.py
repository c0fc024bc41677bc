"""Writes a benchmark's table into docs/benchmarks.md, between the two comments that name it."""

import re
from collections.abc import Sequence
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"


def publish(name: str, header: Sequence[str], rows: Sequence[Sequence[str]], page: Path = PAGE) -> None:
    """A benchmark that has no place on the page is only printed."""
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    table = "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])
    place = re.compile(rf"(?<=<!-- {re.escape(name)} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    if rows and place.search(text := page.read_text(encoding="utf-8")):
        page.write_text(place.sub(lambda _: f"\n{table}\n\n", text, count=1), encoding="utf-8")
        print(f"\nThe table of {name} is in {page.name}.")
