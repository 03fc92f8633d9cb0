"""Our own format, the only one that can describe shared limits."""

import re
import tomllib

from pydantic import BaseModel, ConfigDict, Field

from thinwire.errors import InputError
from thinwire.route.elements import Edge, Limit, listing
from thinwire.route.files.draft import MOST_LINKS, MOST_NODES, Draft, at, rate_of
from thinwire.route.files.schema import validating

_MOST_LIMITS, _MOST_SHARED = 10_000, 2_000_000
# The parser's time and memory grow with the square of the parts in a dotted key.
_LONG_KEY = re.compile(
    r"""(?:^|[{,])[ \t\[]*(?:(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*\.[ \t]*){16}""",
    re.MULTILINE,
)


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class _Node(_Table):
    name: str
    role: str = "worker"
    uplink: str = ""
    downlink: str = ""


class _Link(_Table):
    source: str = Field(alias="from")
    target: str = Field(alias="to")
    rate: str = ""
    bandwidth: str = ""
    latency: str = ""
    loss: str = ""
    one_way: bool = False


class _Limit(_Table):
    name: str
    rate: str
    links: list[Edge] = Field([], fail_fast=True)
    among: list[str] = Field([], fail_fast=True)


class _File(_Table):
    node: list[_Node] = Field([], max_length=MOST_NODES, fail_fast=True)
    link: list[_Link] = Field([], max_length=MOST_LINKS, fail_fast=True)
    limit: list[_Limit] = Field([], max_length=_MOST_LIMITS, fail_fast=True)


def parse(text: str, draft: Draft) -> None:
    with validating():
        file = _File.model_validate(_tables(text))
    for node in file.node:
        draft.node(node.name, node.role)
    for number, link in enumerate(file.link, 1):
        with at(f"link {number}"):
            if link.rate and link.bandwidth:
                raise InputError("give 'rate' or 'bandwidth', not both")
            if not file.node:
                draft.imply(link.source, link.target)
            values = link.model_dump(include={"rate", "bandwidth", "latency", "loss"})
            draft.link(link.source, link.target, values, False if link.one_way else None)
    _add_limits(file, draft)


def _tables(text: str) -> dict[str, object]:
    try:
        if not _LONG_KEY.search(text):
            return tomllib.loads(text)
    except ValueError as error:
        raise InputError(f"this is not valid TOML: {error}") from None
    except RecursionError:
        pass
    raise InputError("its tables or arrays are nested too deeply")


def _add_limits(file: _File, draft: Draft) -> None:
    leaving: dict[str, list[Edge]] = {}
    entering: dict[str, list[Edge]] = {}
    for link in draft.links():
        leaving.setdefault(link.source, []).append((link.source, link.target))
        entering.setdefault(link.target, []).append((link.source, link.target))
    for node in file.node:
        for side, rate, links in (
            ("uplink", node.uplink, leaving),
            ("downlink", node.downlink, entering),
        ):
            if rate:
                with at(name := f"{node.name} {side}"):
                    draft.limits.append(Limit(name, rate_of(rate), tuple(links.get(node.name, ()))))
    work = 0
    for limit in file.limit:
        with at(f"limit {limit.name!r}"):
            if not {"links", "among"} & limit.model_fields_set:
                raise InputError("say what shares it, with 'among' or 'links'")
            if unknown := [repr(name) for name in limit.among if name not in draft.nodes]:
                raise InputError(f"there is no node {listing(unknown)}")
            among = dict.fromkeys(limit.among)
            nearby = [edge for name in among for edge in leaving.get(name, ())]
            if (work := work + len(nearby)) > _MOST_SHARED:
                raise InputError(f"the limits cover more than {_MOST_SHARED} links in all")
            shared = (*limit.links, *(edge for edge in nearby if edge[1] in among))
            draft.limits.append(Limit(limit.name, rate_of(limit.rate), shared))
