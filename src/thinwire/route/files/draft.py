"""What all formats share: values with units, links that run both ways, missing capacities."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from thinwire.errors import InputError
from thinwire.route.elements import Limit, Link, Node, listing
from thinwire.route.units import parse_duration, parse_rate

type Elements = tuple[tuple[Node, ...], tuple[Link, ...], tuple[Limit, ...]]

MOST_NODES, MOST_LINKS = 2000, 300_000
RATE_NAMES = ("bandwidth", "rate", "capacity", "speed", "throughput")
LATENCY_NAMES = ("latency", "delay")
# A map's legend, such as "< 2.5 Gbps". Labels write "MB" for bits too, so that stays unread.
_RATE_LABEL = re.compile(r"(?:<=?|≤)? ?([1-9]\d*(?:\.\d+)? ?[kKMGT](?:bps|b/s|bit/s|bits?)?)")
_LEAST_BARE_RATE = 10_000  # a smaller bare number is more likely in Mbit/s than in bit/s


@contextmanager
def at(place: str) -> Iterator[None]:
    """Say where in the file an error arose."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def is_bare(text: str) -> bool:
    """Whether this is a number with no unit."""
    return re.fullmatch(r"[-+\d.eE]+", text.strip()) is not None


def rate_of(text: str) -> float:
    """A rate in bit/s, unless the lack of a unit leaves it in doubt."""
    rate = parse_rate(text)
    if is_bare(text) and rate < _LEAST_BARE_RATE:
        raise InputError(f"the rate {text} needs a unit, as in '{text} Mbit/s'")
    return rate


def _zoo_rate(given: dict[str, str]) -> str:
    """The Internet Topology Zoo's speed: raw, or else with its prefix, or else in the label."""
    if raw := given.get("linkspeedraw"):
        return f"{raw} bit/s" if is_bare(raw) else raw
    if is_bare(given.get("linkspeed", "")) and "linkspeedunits" in given:
        return f"{given['linkspeed']} {given['linkspeedunits']}"
    label = _RATE_LABEL.fullmatch(given.get("linklabel", ""))
    return label[1] if label else ""


def _latency_of(text: str) -> float:
    seconds = parse_duration(text or "0")
    if seconds and is_bare(text):
        raise InputError(f"the latency {text} needs a unit, as in '{text} ms'")
    return seconds


def _loss_of(text: str) -> float:
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text or 0)
    except ValueError:
        raise InputError(f"{text[:40]!r} is not a loss: write it like 2% or 0.02") from None


class Draft:
    """A topology in the course of being read."""

    def __init__(self, default_rate: float | None) -> None:
        self.default_rate = default_rate
        self.nodes: dict[str, Node] = {}
        self.limits: list[Limit] = []
        self._links: list[tuple[Link, bool | None]] = []
        self._unrated: list[str] = []

    def node(self, name: str, role: str = "worker") -> None:
        if name in self.nodes:
            raise InputError(f"more than one node is called {name!r}")
        if len(self.nodes) == MOST_NODES:
            raise InputError(f"there are more nodes than the limit of {MOST_NODES}")
        self.nodes[name] = Node(name, role.strip().lower())

    def imply(self, *names: str) -> None:
        """Add as workers those of a link's ends that are new."""
        for name in names:
            if name not in self.nodes:
                self.node(name)

    def link(
        self,
        source: str,
        target: str,
        values: dict[str, str],
        both_ways: bool | None = None,
        tries: float = 1.0,
    ) -> None:
        """Add a link from the text of its rate, latency and loss, under any of their names.

        By default it runs both ways unless the file also gives its reverse. `tries`, the mean
        transmissions for each packet, divides the default rate.
        """
        if source == target:
            return  # Exports of a full matrix have a diagonal, which carries nothing.
        if len(self._links) + len(self._unrated) == MOST_LINKS:
            raise InputError(f"there are more links than the limit of {MOST_LINKS}")
        given = {key.lower(): text.strip() for key, text in values.items() if text.strip()}
        rate_text, latency, loss = (
            next((given[name] for name in names if name in given), "")
            for names in (RATE_NAMES, LATENCY_NAMES, ("loss",))
        )
        if rate_text := rate_text or _zoo_rate(given):
            rate = rate_of(rate_text)
        elif self.default_rate is not None:
            rate = self.default_rate / tries
        else:
            self._unrated.append(f"{source!r} - {target!r}")
            return
        link = Link(source, target, rate, _latency_of(latency), _loss_of(loss))
        self._links.append((link, both_ways))

    def links(self) -> list[Link]:
        """The directed links so far."""
        if self._unrated:
            raise InputError(
                f"no capacity is given for {listing(self._unrated, 5)}. Add it to the file, or "
                "assume one with --default-rate 10Mbit/s "
                "(in Python, Topology.read(file, default_rate='10 Mbit/s'))"
            )
        given = {(link.source, link.target) for link, _ in self._links}
        links = []
        for link, both_ways in self._links:
            links.append(link)
            if both_ways or (both_ways is None and (link.target, link.source) not in given):
                links.append(replace(link, source=link.target, target=link.source))
        return links

    def finish(self) -> Elements:
        links = self.links()
        if not self.nodes:
            raise InputError("there are no nodes or links in it")
        return tuple(self.nodes.values()), tuple(links), tuple(self.limits)
