"""`thinwire report`."""

from argparse import ArgumentParser
from pathlib import Path

lazy from thinwire.lab.report import write_report


def report_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", type=Path, nargs="+", metavar="RUN", help="Folders that `thinwire train` wrote.")
    add("--out", type=Path, default="report.html", help="The page to write [%(default)s].")


def report(runs: list[Path], out: Path) -> None:
    """Compare runs on one self-contained HTML page."""
    write_report(runs, out)
    print(f"The report is in {out}.")
