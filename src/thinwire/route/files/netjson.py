"""NetJSON's NetworkGraph, as mesh routing daemons export it."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from thinwire.errors import InputError
from thinwire.route.files.draft import MOST_LINKS, MOST_NODES, Draft, at
from thinwire.route.files.schema import validating


class _Entry(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)

    properties: dict[str, Any] | None = None

    def texts(self) -> dict[str, str]:
        return {k: str(v) for k, v in (self.properties or {}).items() if v is not None}


class _Node(_Entry):
    id: str


class _Link(_Entry):
    source: str
    target: str
    cost: float | None = None


class _Kind(BaseModel):
    type: object = None


class _Graph(BaseModel):
    metric: str | None = None
    nodes: list[_Node] = Field(max_length=MOST_NODES, fail_fast=True)
    links: list[_Link] = Field(max_length=MOST_LINKS, fail_fast=True)


def parse(text: str, draft: Draft) -> None:
    with validating():
        if (kind := _Kind.model_validate_json(text).type) != "NetworkGraph":
            found = "no type" if kind is None else f"the type {str(kind)[:40]!r}"
            raise InputError(f"this JSON is not a NetJSON NetworkGraph: it has {found}")
        graph = _Graph.model_validate_json(text)
    for node in graph.nodes:
        draft.node(node.id, node.texts().get("role", "worker"))
    # ETX counts the transmissions that a packet takes. Other metrics say nothing about rates.
    is_etx = (graph.metric or "").lower().startswith("etx")
    for number, link in enumerate(graph.links, 1):
        tries = max(link.cost or 1.0, 1.0) if is_etx else 1.0
        with at(f"link {number}"):
            draft.link(link.source, link.target, link.texts(), tries=tries)
