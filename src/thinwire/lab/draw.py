"""Pictures of a plan: the load on the whole network, and then its largest trees one by one."""

import math
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from typing import Any

lazy import networkx as nx
lazy from matplotlib.axes import Axes
lazy from matplotlib.cm import ScalarMappable
lazy from matplotlib.collections import LineCollection
lazy from matplotlib.colors import LinearSegmentedColormap, Normalize
lazy from matplotlib.figure import Figure
lazy from matplotlib.patches import FancyArrowPatch

from thinwire.errors import InputError, require_extra
from thinwire.route.plan import Plan, Tree
from thinwire.route.topology import Edge, Topology
from thinwire.route.units import format_duration, format_rate

_FORMATS = (".png", ".svg", ".pdf")
_MOST_TREES, _MOST_NAMES, _MOST_RATES, _MOST_ARROWS = 6, 40, 16, 300
_LONGEST_NAME = 28
_MARKERS = {"worker": "o", "relay": "^", "server": "s", "switch": "D"}
_INK, _FAINT, _DOWN, _UP = "#263238", "#d5dbdf", "#1565c0", "#e65100"
_LOADS = ("#80cbc4", "#fbc02d", "#b71c1c")


def draw_plan(topology: Topology, plan: Plan, path: Path) -> None:
    """Write the picture to a .png, .svg or .pdf file."""
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"{path}: a picture's name ends in one of {', '.join(_FORMATS)}")
    figure = plan_figure(topology, plan)
    try:
        figure.savefig(path, dpi=120)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def plan_figure(topology: Topology, plan: Plan) -> Figure:
    """The network, coloured by how busy each link is, above the trees that carry the most."""
    require_extra("plot", "matplotlib", "networkx")
    shown = sorted(plan.trees, key=lambda tree: -tree.share)[:_MOST_TREES]
    columns = min(len(shown), 3)
    rows = math.ceil(len(shown) / columns)
    figure = Figure(figsize=(11, 6 + 3 * rows), layout="constrained")
    grid = figure.add_gridspec(2, 1, height_ratios=[2, rows])
    top, bottom = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    canvas = _Canvas(topology)
    top.suptitle(
        f"{plan.pattern.capitalize()}: {format_duration(plan.seconds)} a round "
        f"(lower bound {format_duration(plan.lower_bound_seconds)})"
    )
    canvas.load(top.subplots(), plan)
    key = "; orange up to the root, blue back down" if plan.pattern == "merge" else ""
    bottom.suptitle(f"Trees ({len(shown)} of {len(plan.trees)}{key})")
    for place, tree in enumerate(shown, 1):
        canvas.tree(bottom.add_subplot(rows, columns, place), tree, plan.pattern)
    return figure


class _Canvas:
    """One layout of the network, for all panels."""

    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        graph = nx.Graph()
        graph.add_nodes_from(node.name for node in topology.nodes)
        graph.add_edges_from(topology.link)
        self.pairs = list(graph.edges)
        # In a dense mesh, a force layout puts nodes on top of other nodes' links.
        dense = nx.density(graph) > 0.6 and len(graph) > 2
        self.at = nx.circular_layout(graph) if dense else nx.kamada_kawai_layout(graph)

    def load(self, axes: Axes, plan: Plan) -> None:
        busy = self._busy(plan)
        peak = max(busy.values(), default=1.0)
        colours = ScalarMappable(Normalize(0, 100), LinearSegmentedColormap.from_list("", _LOADS))
        self._network(axes, names=len(self.at) <= _MOST_NAMES, size=9)
        for edge in sorted(busy, key=busy.__getitem__)[-_MOST_ARROWS:]:
            self._arrow(axes, edge, colours.cmap(busy[edge] / peak), 2.0)
        if len(self.pairs) <= _MOST_RATES:
            for a, b in self.pairs:
                links = filter(None, map(self.topology.link.get, ((a, b), (b, a))))
                rates = " / ".join(dict.fromkeys(format_rate(link.rate) for link in links))
                x, y = 0.72 * self.at[a] + 0.28 * self.at[b]
                _label(axes, (x, y), rates, 7, lift=0)
        label = "Busy time of each link or its limit, % of the busiest"
        axes.figure.colorbar(colours, ax=axes, shrink=0.7, label=label)
        axes.figure.legend(*axes.get_legend_handles_labels(), loc="upper left", frameon=False)

    def tree(self, axes: Axes, tree: Tree, pattern: str) -> None:
        self._network(axes, names=len(self.at) <= _MOST_RATES // 2, size=7)
        for hops, colour in ((tree.edges, _DOWN), (tree.up, _UP)):
            for edge in list(dict.fromkeys(self._links(hops)))[:_MOST_ARROWS]:
                self._arrow(axes, edge, colour, 1.3)
        x, y = self.at[tree.source]
        axes.scatter(x, y, s=170, c="none", edgecolors=_DOWN, lw=2, zorder=3)
        whose = "of the weights, at" if pattern == "merge" else "of the message of"
        title = f"{tree.share:.0%} {whose} {_short(tree.source)}"
        axes.set_title(title, fontsize=9, parse_math=False, usetex=False)

    def _busy(self, plan: Plan) -> dict[Edge, float]:
        """For each link in use, load ÷ rate: its own, or its busiest limit's."""
        carried: dict[Edge, float] = defaultdict(float)
        for tree in plan.trees:
            for edge in self._links(tree.up + tree.edges):
                carried[edge] += tree.share
        busy = {edge: load / self.topology.link[edge].rate for edge, load in carried.items()}
        for limit in self.topology.limits:
            shared = sum(carried[edge] for edge in limit.links) / limit.rate
            busy |= {edge: max(busy[edge], shared) for edge in limit.links if edge in busy}
        return busy

    def _links(self, hops: tuple[Edge, ...]) -> list[Edge]:
        return [edge for hop in hops for edge in pairwise(self.topology.path(*hop) or ())]

    def _network(self, axes: Axes, *, names: bool, size: int) -> None:
        lines = [(self.at[a], self.at[b]) for a, b in self.pairs]
        axes.add_collection(LineCollection(lines, colors=_FAINT, linewidths=1, zorder=0))
        area = size**2 * min(1.0, 20 / len(self.at))
        for role, marker in _MARKERS.items():
            if points := [self.at[name] for name in self.topology.named(role)]:
                xs, ys = zip(*points, strict=True)
                fill = _INK if role == "worker" else "white"
                style: dict[str, Any] = {"marker": marker, "edgecolors": _INK, "zorder": 3}
                axes.scatter(xs, ys, area, fill, label=role, **style)
        for name, (x, y) in self.at.items() if names else ():
            _label(axes, (x, y), _short(name), size, lift=(size + 4) * (1 if y >= 0 else -1))
        axes.margins(0.12)
        axes.set_axis_off()

    def _arrow(self, axes: Axes, edge: Edge, colour: Any, width: float) -> None:
        style: dict[str, Any] = {
            "arrowstyle": "-|>",
            "connectionstyle": "arc3,rad=0.07",
            "mutation_scale": 6 * width,
        }
        ends = (tuple(self.at[name]) for name in edge)
        axes.add_artist(
            FancyArrowPatch(*ends, color=colour, lw=width, shrinkA=4, shrinkB=4, **style)
        )


def _label(axes: Axes, point: tuple[float, float], text: str, size: int, lift: int) -> None:
    """Plain text: a name such as `$x$` must not be read as mathematics."""
    axes.annotate(
        text,
        point,
        (0, lift),
        textcoords="offset points",
        ha="center",
        va="center",
        fontsize=size,
        parse_math=False,
        usetex=False,
        bbox={"boxstyle": "round,pad=0.15", "fc": "white", "ec": "none", "alpha": 0.8},
        zorder=4,
    )


def _short(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…"
