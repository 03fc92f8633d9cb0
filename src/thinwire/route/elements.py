"""What a network is made of: nodes, directed links, and the capacities that links share."""

from collections.abc import Iterable
from dataclasses import dataclass

from thinwire.errors import InputError

Edge = tuple[str, str]

ROLES = ("worker", "relay", "server", "switch")
SLOWEST, FASTEST = 1e-3, 1e18  # bit/s; past these, ratios of rates lose their precision
LONGEST_LATENCY = 3600.0


def listing(items: Iterable[str], most: int = 8) -> str:
    """The first few items, for a message."""
    found = list(items)
    rest = f" and {len(found) - most} more" if len(found) > most else ""
    return ", ".join(found[:most]) + rest


@dataclass(frozen=True)
class Node:
    """A worker trains. A relay or a server only forwards and sums. A switch runs no code."""

    name: str
    role: str = "worker"

    def __post_init__(self) -> None:
        if not self.name or not self.name.isprintable():
            raise InputError(f"a node's name must be printable text, not {self.name!r}")
        if self.role not in ROLES:
            raise InputError(f"node {self.name!r} has role {self.role!r}: use {listing(ROLES)}")


@dataclass(frozen=True)
class Link:
    """One direction of a link: `rate` in bit/s, one-way `latency` in seconds, `loss` a fraction."""

    source: str
    target: str
    rate: float
    latency: float = 0.0
    loss: float = 0.0

    def __post_init__(self) -> None:
        if self.source == self.target:
            raise InputError(f"link {self} joins a node to itself")
        if not SLOWEST <= self.rate <= FASTEST:
            raise InputError(f"link {self} cannot have a rate of {self.rate} bit/s")
        if not 0 <= self.latency <= LONGEST_LATENCY:
            raise InputError(f"link {self} cannot have a latency of {self.latency} s")
        if not 0 <= self.loss < 1:
            raise InputError(f"link {self} has loss {self.loss}: give a fraction under 1, or '2%'")

    def __str__(self) -> str:
        return f"{self.source!r} > {self.target!r}"


@dataclass(frozen=True)
class Limit:
    """A capacity in bit/s that directed links share: an uplink, a downlink, a Wi-Fi cell."""

    name: str
    rate: float
    links: tuple[Edge, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "links", tuple(dict.fromkeys((a, b) for a, b in self.links)))
        if not SLOWEST <= self.rate <= FASTEST:
            raise InputError(f"limit {self.name!r} cannot have a rate of {self.rate} bit/s")
