"""GML, as the Internet Topology Zoo, NetworkX and igraph write it. Nodes go by their `id`.

NetworkX's reader refuses what many of the Zoo's files have: parallel edges in a graph that does
not declare itself a multigraph.
"""

import html
import re

from thinwire.errors import InputError
from thinwire.route.files.draft import Draft, at

type _Pairs = list[tuple[str, str | _Pairs]]

_TOKEN = re.compile(r'#[^\r\n]*|"[^"]*"|[\[\]"]|[^\s\[\]"]+')
_KEY = re.compile(r"[A-Za-z_]\w*")
_DEEPEST, _MOST_TOKENS = 64, 4_000_000


def parse(text: str, draft: Draft) -> None:
    if text.lstrip().startswith("<"):
        raise InputError("this is XML, and not GML: if it is GraphML, end its name in .graphml")
    graphs = _lists(_pairs(text), "graph")
    if len(graphs) != 1:
        raise InputError(f"GML must hold one graph [ ... ], and this has {len(graphs)}")
    directed = _values(graphs[0]).get("directed", "0")
    if directed not in ("0", "1"):
        raise InputError(f"'directed' must be 0 or 1, not {directed[:40]!r}")
    for number, node in enumerate(_lists(graphs[0], "node"), 1):
        with at(f"node {number}"):
            found = _values(node, "id")
            draft.node(found["id"], found.get("role", "worker"))
    for number, edge in enumerate(_lists(graphs[0], "edge"), 1):
        with at(f"edge {number}"):
            found = _values(edge, "source", "target")
            draft.link(found["source"], found["target"], found, both_ways=directed == "0")


def _pairs(text: str) -> _Pairs:
    """The file as keys and values. A value is text, or more pairs."""
    unclosed: list[_Pairs] = [[]]
    key = None
    for count, match in enumerate(_TOKEN.finditer(text)):
        if count > _MOST_TOKENS or len(unclosed) > _DEEPEST:
            raise InputError(f"the limits are {_DEEPEST} levels and {_MOST_TOKENS} words")
        token = match[0]
        if token.startswith("#"):
            continue
        if key is None and _KEY.fullmatch(token):
            key = token.lower()
        elif key is None and token == "]" and len(unclosed) > 1:
            unclosed.pop()
        elif key is None or token in ("]", '"'):
            line = text.count("\n", 0, match.start()) + 1
            wanted = "a key" if key is None else f"a value for {key[:40]!r}"
            raise InputError(f"line {line}: GML needs {wanted} here, not {token[:40]!r}")
        elif token == "[":
            inner: _Pairs = []
            unclosed[-1].append((key, inner))
            unclosed.append(inner)
            key = None
        else:
            unclosed[-1].append((key, html.unescape(token.strip('"'))))
            key = None
    if key is not None or len(unclosed) > 1:
        raise InputError("the file ends too soon: a value or a ] is missing")
    return unclosed[0]


def _lists(pairs: _Pairs, name: str) -> list[_Pairs]:
    return [value for key, value in pairs if key == name and isinstance(value, list)]


def _values(pairs: _Pairs, *required: str) -> dict[str, str]:
    """The plain values. A key may repeat, as a list's does, but not one that names a node."""
    keys = [key for key, value in pairs if isinstance(value, str)]
    for key in required:
        if keys.count(key) != 1:
            raise InputError(f"it needs one {key!r}, and has {keys.count(key)}")
    return {key: value for key, value in pairs if isinstance(value, str)}
