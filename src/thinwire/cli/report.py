"""`thinwire report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def report(
    runs: Annotated[list[Path], Argument(help="Folders that `thinwire train` wrote.")],
    out: Annotated[Path, Option(help="The page to write.")] = Path("report.html"),
) -> None:
    """Compare runs on one self-contained HTML page."""
    from thinwire.lab.report import write_report

    write_report(runs, out)
    print(f"The report is in {out}.")
