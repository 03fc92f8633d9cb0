"""The report's pictures, as data URLs. Run names stay out of them: the page has the legend."""

import base64
import io
import statistics
from collections.abc import Sequence

from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, NullFormatter

from thinwire.lab.draw import plan_figure
from thinwire.lab.report.runs import Details, Histogram, Run, Span

_ACROSS = {"step": "Steps", "seconds": "Seconds", "bytes_sent": "Bytes sent by rank 0"}
_DASHES = ("solid", "dashed", "dotted", "dashdot")
_ACTIVITIES = {
    "compute": "#b0bec5",
    "encode": "#1565c0",
    "apply": "#00897b",
    "wait": "#c62828",
    "receive": "#f9a825",
}
_MOST_RANKS = 8


def colour(number: int) -> str:
    return to_hex(colormaps["tab10"](number % 10))


def curves(runs: Sequence[Run]) -> str:
    """Loss and accuracy against steps, time and bytes."""
    figure = Figure(figsize=(11, 6), layout="constrained")
    grid = figure.subplots(2, 3, sharex="col", sharey="row")
    for panels, up, scale in zip(grid, ("loss", "accuracy"), (1, 100), strict=True):
        for axes, across in zip(panels, _ACROSS, strict=True):
            for number, run in enumerate(runs):
                rows = [row for row in run.rows if getattr(row, up) is not None]
                axes.plot(
                    [getattr(row, across) for row in rows],
                    [getattr(row, up) * scale for row in rows],
                    color=colour(number),
                    linestyle=_DASHES[number // 10],
                    marker="." if len(rows) < 30 else "",
                )
            axes.grid(alpha=0.3)
            axes.spines[["top", "right"]].set_visible(False)
    for axes, label in zip(grid[1], _ACROSS.values(), strict=True):
        axes.set_xlabel(label)
    grid[0, 0].set_ylabel("Training loss")
    grid[1, 0].set_ylabel("Test accuracy, %")
    if any(row.bytes_sent for run in runs for row in run.rows):
        grid[1, 2].set_xscale("log", nonpositive="mask")
        grid[1, 2].xaxis.set_minor_formatter(NullFormatter())
    grid[1, 2].xaxis.set_major_formatter(EngFormatter("B"))
    return _url(figure)


def timeline(spans: Sequence[Span]) -> str | None:
    """What each rank did from one round's start to the next, in a step of median length."""
    starts = {s.args["round"]: s.ts for s in reversed(spans) if s.name == "send" and s.pid == 1}
    steps = [(starts[n + 1] - start, start) for n, start in starts.items() if n + 1 in starts]
    if not steps:
        return None
    length, start = statistics.median_low(steps)
    ranks = min(max(span.pid for span in spans), _MOST_RANKS)
    figure = Figure(figsize=(11, 1 + 0.5 * ranks), layout="constrained")
    axes = figure.subplots()
    for span in spans:
        seen = start - span.dur < span.ts < start + length and span.pid <= ranks
        if seen and span.name in _ACTIVITIES:
            lane = (span.pid + 0.15, 0.2) if span.name == "receive" else (span.pid - 0.35, 0.45)
            bar = (span.ts - start) / 1000, span.dur / 1000
            axes.broken_barh([bar], lane, facecolor=_ACTIVITIES[span.name])
    axes.set(xlim=(0, length / 1000), ylim=(ranks + 0.5, 0.5), xlabel="Milliseconds")
    axes.set_yticks(range(1, ranks + 1), [f"rank {rank}" for rank in range(ranks)])
    keys = [Patch(color=fill, label=name) for name, fill in _ACTIVITIES.items()]
    figure.legend(handles=keys, loc="outside upper center", ncols=len(keys), frameon=False)
    return _url(figure)


def routes(details: Details) -> str:
    return _url(plan_figure(details.network, details.plan))


def outline(histogram: Histogram) -> str:
    """The points of an SVG polygon in a box of 100 by 20."""
    width, peak = 100 / max(len(histogram.counts), 1), max([*histogram.counts, 1])
    corners = [
        f"{(place + side) * width:.1f},{20 - 20 * count / peak:.1f}"
        for place, count in enumerate(histogram.counts)
        for side in (0, 1)
    ]
    return " ".join(["0,20", *corners, "100,20"])


def _url(figure: Figure) -> str:
    data = io.BytesIO()
    figure.savefig(data, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(data.getvalue()).decode()
