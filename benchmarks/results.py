"""Writes the tables of docs/results.md and the README, and their pictures, from the records.

    python benchmarks/results.py [--check]

A table stands between `<!-- NAME -->` and `<!-- end -->`, where NAME is a function of tables.py.
`--check` changes nothing, and fails if a table is out of date.
"""

import re
import sys
from pathlib import Path

import tables

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.DOTALL)


def filled(match: re.Match) -> str:
    head, *rows = getattr(tables, match[1])()
    rule = ["---", *["--:"] * (len(head) - 1)]
    lines = (f"| {' | '.join(map(str, row))} |\n" for row in (head, rule, *rows))
    return f"<!-- {match[1]} -->\n{''.join(lines)}<!-- end -->"


def main() -> None:
    checks = "--check" in sys.argv
    for page in (ROOT / "docs/results.md", ROOT / "README.md"):
        old = page.read_text("utf-8")
        new = BLOCK.sub(filled, old)
        if checks and new != old:
            sys.exit(f"{page.name} is out of date: run python benchmarks/results.py")
        if new != old:
            page.write_text(new, "utf-8")
    if not checks:
        import pictures

        pictures.draw(ROOT / "docs")


if __name__ == "__main__":
    main()
