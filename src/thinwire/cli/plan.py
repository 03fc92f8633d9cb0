"""`thinwire plan`: the routes for a topology file, beside the usual alternatives."""

import json
from argparse import ArgumentParser
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from thinwire.route.units import format_duration, format_size, parse_size
lazy from thinwire.lab.draw import draw_plan
lazy from thinwire.paper import baselines
lazy from thinwire.route.plan import Plan
lazy from thinwire.route.planner import make_plan
lazy from thinwire.route.topology import Topology

_MOST_COMPARED_HOSTS = 150  # A baseline has a tree for each worker, so N² edges to simulate.
_MOST_STAGED_HOSTS = 32  # Algorithm 3 runs one Dijkstra for each pair of workers.


def plan_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, help="A topology: TOML, CSV, GraphML, GML or NetJSON.")
    add("--bytes", dest="size", default="1MB", help="Each worker's encoded message [%(default)s].")
    add("--pattern", default="auto", help="auto, multicast or merge [%(default)s].")
    add("--json", dest="as_json", action="store_true", help="Print the plan as JSON.")
    add("--picture", type=Path, metavar="FILE", help="Draw the trees as .png, .svg or .pdf.")
    add("--default-rate", metavar="RATE", help="The rate of links that have none, as in 10Mbit/s.")
    add("--largest-part", action="store_true", help="Keep the largest part of a split network.")
    add("--compare", action="store_true", help="Time the usual routes, even on a large network.")


def plan(
    file: Path,
    size: str,
    pattern: str,
    as_json: bool,
    picture: Path | None,
    compare: bool,
    **reading: Any,
) -> None:
    """Plan the routes of a round, and predict its time."""
    message_bytes = parse_size(size)
    topology = Topology.read(file, **reading)
    chosen = make_plan(topology, message_bytes, pattern)
    if picture:
        draw_plan(topology, chosen, picture)
    if as_json:
        print(json.dumps(_as_dict(chosen, message_bytes)))
        return
    print(
        f"Workers: {len(topology.workers)}. Message: {format_size(message_bytes)} each, "
        f"in pieces of up to {format_size(chosen.piece_bytes)}.\n"
    )
    if compare or len(topology.hosts) <= _MOST_COMPARED_HOSTS:
        _print_table(chosen, _baselines(topology, message_bytes))
    else:
        _print_table(chosen, {})
        print(
            "\nDirect sends, a ring and a star take long to simulate at this size: add --compare."
        )


def _as_dict(chosen: Plan, message_bytes: int) -> dict[str, Any]:
    messages: dict[str, list[Any]] = {}
    for tree in chosen.trees:
        messages.setdefault(tree.source if chosen.pattern == "multicast" else "", []).append(tree)
    trees = []
    for group in messages.values():
        # Rounding the cuts, and not the shares, makes the bytes add up to the message.
        cuts = [0, *(round(s * message_bytes) for s in accumulate(t.share for t in group))]
        for tree, (start, end) in zip(group, pairwise(cuts), strict=True):
            entry = {"source": tree.source, "bytes": end - start, "edges": tree.edges}
            trees.append(entry | {"up": tree.up} if chosen.pattern == "merge" else entry)
    return {
        "pattern": chosen.pattern,
        "seconds": chosen.seconds,
        "lower_bound_seconds": chosen.lower_bound_seconds,
        "piece_bytes": chosen.piece_bytes,
        "trees": trees,
    }


def _baselines(topology: Topology, message_bytes: int) -> dict[str, Plan]:
    makers = {"direct sends": baselines.direct, "ring": baselines.ring, "star": baselines.star}
    if len(topology.hosts) <= _MOST_STAGED_HOSTS:
        makers["Algorithm 3"] = baselines.staged
    return {name: make(topology, message_bytes) for name, make in makers.items()}


def _print_table(chosen: Plan, others: dict[str, Plan]) -> None:
    def timing(seconds: float) -> tuple[str, str]:
        return format_duration(seconds), f"{seconds / chosen.seconds:.2f}" if seconds else "-"

    rows = [("Routes", "Round", "÷ plan", "Trees", "Depth")]
    for name, each in ({f"plan ({chosen.pattern})": chosen} | others).items():
        depth = max(tree.depth for tree in each.trees)
        rows.append((name, *timing(each.seconds), str(len(each.trees)), str(depth)))
    rows.append((f"lower bound ({chosen.pattern})", *timing(chosen.lower_bound_seconds), "", ""))
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    heading, *lines = (
        "   ".join([name.ljust(first), *map(str.rjust, cells, widths, strict=True)]).rstrip()
        for name, *cells in rows
    )
    print(heading, "─" * len(heading), *lines, sep="\n")
