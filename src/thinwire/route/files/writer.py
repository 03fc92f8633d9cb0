"""Write a topology as our TOML, with every value exact."""

import json
from collections.abc import Callable, Sequence

from thinwire.route.elements import Limit, Link, Node
from thinwire.route.units import format_duration, format_rate, parse_duration, parse_rate


def to_toml(nodes: Sequence[Node], links: Sequence[Link], limits: Sequence[Limit]) -> str:
    edges = {(link.source, link.target) for link in links}
    tables = [
        ["[[node]]", f"name = {_quoted(node.name)}", f'role = "{node.role}"'] for node in nodes
    ]
    for link in links:
        table = ["[[link]]", f"from = {_quoted(link.source)}", f"to = {_quoted(link.target)}"]
        table.append(f"rate = {_rate(link.rate)}")
        if link.latency:
            table.append(f"latency = {_exact(link.latency, format_duration, parse_duration, 's')}")
        if link.loss:
            table.append(f"loss = {float(link.loss)!r}")
        if (link.target, link.source) not in edges:
            table.append("one_way = true")
        tables.append(table)
    for limit in limits:
        table = ["[[limit]]", f"name = {_quoted(limit.name)}", f"rate = {_rate(limit.rate)}"]
        pairs = (f"    [{_quoted(a)}, {_quoted(b)}]," for a, b in limit.links)
        tables.append([*table, "links = [", *pairs, "]"])
    return "\n\n".join("\n".join(table) for table in tables) + "\n"


def _quoted(text: str) -> str:
    """JSON's escapes are all valid in TOML, which also forbids a raw DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _rate(rate: float) -> str:
    return _exact(rate, format_rate, parse_rate, "bit/s")


def _exact(
    value: float, short: Callable[[float], str], parse: Callable[[str], float], unit: str
) -> str:
    """The short form, where it loses nothing."""
    text = short(value)
    return _quoted(text if parse(text) == value else f"{float(value)!r} {unit}")
