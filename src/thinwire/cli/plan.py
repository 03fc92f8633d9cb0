"""`thinwire plan`: the routes for a topology file, beside the usual alternatives."""

import json
from itertools import accumulate, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from thinwire.route.plan import Plan
    from thinwire.route.topology import Topology

_MOST_STAGED_HOSTS = 32  # Algorithm 3 runs one Dijkstra for each pair of workers


def plan(
    file: Annotated[Path, typer.Argument(help="A topology: TOML, CSV, GraphML or NetJSON.")],
    size: Annotated[
        str, typer.Option("--bytes", help="Each worker's encoded message, as in 4096 or 2MB.")
    ] = "1MB",
    pattern: Annotated[str, typer.Option(help="auto, multicast or merge.")] = "auto",
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
    picture: Annotated[
        Path | None, typer.Option(help="Draw the trees into this .png, .svg or .pdf file.")
    ] = None,
    default_rate: Annotated[
        str | None, typer.Option(help="The rate of links that have none, as in 10Mbit/s.")
    ] = None,
    largest_part: Annotated[
        bool, typer.Option("--largest-part", help="Keep the largest part of a split network.")
    ] = False,
) -> None:
    """Plan the routes of a round, and predict its time."""
    from thinwire.route.planner import make_plan
    from thinwire.route.topology import Topology
    from thinwire.route.units import parse_size

    message_bytes = parse_size(size)
    topology = Topology.read(file, default_rate=default_rate, largest_part=largest_part)
    chosen = make_plan(topology, message_bytes, pattern)
    if picture:
        from thinwire.lab.draw import draw_plan

        draw_plan(topology, chosen, picture)
    if as_json:
        typer.echo(json.dumps(_as_dict(chosen, message_bytes)))
    else:
        _print_table(topology, chosen, message_bytes)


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


def _print_table(topology: Topology, chosen: Plan, message_bytes: int) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    from thinwire.route import baselines
    from thinwire.route.units import format_duration, format_size

    others = {"direct sends": baselines.direct, "ring": baselines.ring, "star": baselines.star}
    if len(topology.hosts) <= _MOST_STAGED_HOSTS:
        others["Algorithm 3"] = baselines.staged
    plans = {f"plan ({chosen.pattern})": chosen}
    plans |= {name: make(topology, message_bytes) for name, make in others.items()}

    def timing(seconds: float) -> tuple[str, str]:
        return format_duration(seconds), f"{seconds / chosen.seconds:.2f}" if seconds else "-"

    headings = (Column(text, justify="right") for text in ("Round", "÷ plan", "Trees", "Depth"))
    table = Table("Routes", *headings, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name, each in plans.items():
        depth = max(tree.depth for tree in each.trees)
        table.add_row(name, *timing(each.seconds), str(len(each.trees)), str(depth))
    table.add_row(f"lower bound ({chosen.pattern})", *timing(chosen.lower_bound_seconds))
    console = Console(markup=False, highlight=False)
    console.print(
        f"Workers: {len(topology.workers)}. Message: {format_size(message_bytes)} each, "
        f"in pieces of up to {format_size(chosen.piece_bytes)}.\n"
    )
    console.print(table)
