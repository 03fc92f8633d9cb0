"""One self-contained HTML page about some runs of `thinwire train`."""

from collections.abc import Sequence
from pathlib import Path

lazy from jinja2 import Environment, PackageLoader, StrictUndefined

from thinwire.errors import InputError, require_extra
from thinwire.lab.report.runs import read_run
from thinwire.route.units import format_duration, format_size
lazy from thinwire.lab.report import charts

MOST_RUNS = 40


def write_report(folders: Sequence[Path], out: Path) -> None:
    """The page loads nothing from elsewhere, and holds no script."""
    if len(folders) > MOST_RUNS:
        raise InputError(f"a report shows at most {MOST_RUNS} runs, not {len(folders)}")
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{out}: a report's name ends in .html")
    names = [folder.resolve().name for folder in folders]
    runs = [
        read_run(folder, name if names.count(name) == 1 else str(folder))
        for folder, name in zip(folders, names, strict=True)
    ]
    require_extra("plot", "matplotlib", "jinja2", "networkx")
    pages = Environment(
        loader=PackageLoader(__name__, "."), autoescape=True, undefined=StrictUndefined
    )
    pages.filters |= {"size": format_size, "duration": format_duration}
    page = pages.get_template("page.html").render(runs=runs, charts=charts)
    try:
        out.write_text(page, "utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from None
