"""GraphML, as the Internet Topology Zoo writes it. Nodes go by their `id`."""

from xml.etree.ElementTree import Element, ParseError, TreeBuilder, XMLParser

from thinwire.errors import InputError
from thinwire.route.files.draft import Draft, at

_DEEPEST, _MOST_ELEMENTS = 64, 1_000_000
_OTHER_XML = {"gexf": "GEXF", "html": "a web page", "svg": "an SVG picture", "gxl": "GXL"}


class _Builder(TreeBuilder):
    """Drops namespaces, and refuses what could make a small file take much memory."""

    depth = elements = 0

    def start(self, tag: str, attrs: dict[str, str], /) -> Element:
        if not self.elements:
            _check_root(tag)
        self.depth += 1
        self.elements += 1
        if self.depth > _DEEPEST or self.elements > _MOST_ELEMENTS:
            raise InputError(f"the limits are {_DEEPEST} levels and {_MOST_ELEMENTS} elements")
        return super().start(tag.rpartition("}")[2], dict(attrs))

    def end(self, tag: str, /) -> Element:
        self.depth -= 1
        return super().end(tag.rpartition("}")[2])

    def doctype(self, root: str, *_: object) -> None:
        _check_root(root.rpartition(":")[2])
        raise InputError("remove the DOCTYPE: GraphML needs none, and its entities can be huge")


def _check_root(tag: str) -> None:
    if (name := tag.rpartition("}")[2][:40]) != "graphml":
        kind = f"{_OTHER_XML[name.lower()]}, " if name.lower() in _OTHER_XML else "XML, "
        raise InputError(f"this is {kind}not GraphML: it starts with <{name}>, not <graphml>")


def parse(text: str, draft: Draft) -> None:
    parser = XMLParser(target=_Builder())
    try:
        parser.feed(text.lstrip())
        root = parser.close()
    except ParseError as error:
        raise InputError(f"this is not well-formed XML: {error}") from None
    graphs = list(root.iter("graph"))
    if len(graphs) != 1 or root.find(".//hyperedge") is not None:
        raise InputError("GraphML must hold one <graph>, with no nested graphs or hyperedges")

    keys = root.findall("key")
    names = {key.get("id"): key.get("attr.name", key.get("id", "")).lower() for key in keys}
    defaults: dict[str, dict[str, str]] = {"node": {}, "edge": {}}
    for key in keys:
        for kind, known in defaults.items():
            if key.get("for", "all") in (kind, "all") and key.findtext("default"):
                known[names[key.get("id")]] = key.findtext("default", "")
    if sum(map(len, defaults.values())) > _DEEPEST:
        raise InputError(f"more than {_DEEPEST} keys have a default")

    def values(element: Element) -> dict[str, str]:
        given = {names.get(d.get("key"), ""): d.text or "" for d in element.findall("data")}
        return defaults[element.tag] | given

    for node in graphs[0].findall("node"):
        draft.node(node.get("id", ""), values(node).get("role", "worker"))
    directed = "true" if graphs[0].get("edgedefault") == "directed" else "false"
    for edge in graphs[0].findall("edge"):
        source, target, found = edge.get("source", ""), edge.get("target", ""), values(edge)
        with at(f"edge {source!r} - {target!r}"):
            draft.link(source, target, found, edge.get("directed", directed) not in ("true", "1"))
