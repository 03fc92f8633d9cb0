"""What carries frames between two nodes, and a form of it in memory for tests and simulation."""

import queue
from dataclasses import dataclass
from typing import Protocol

MAX_FRAME = 2**20 + 64
"""Bytes. Longer messages travel in pieces, and a longer frame is refused unread."""


@dataclass(frozen=True)
class Endpoint:
    """What a node knows when it begins to listen."""

    node: int
    run: bytes  # Tells this run's connections from those of any other.
    key: bytes | None
    host: str  # The address by which this machine reaches the others.
    local: bool  # Whether all nodes are on this machine.
    timeout: float
    nodes: int = 2


class Transport(Protocol):
    """Frames arrive whole and mostly in order, but a broken connection may lose some.

    One thread makes all calls but `wake`.
    """

    address: str

    def dial(self, peer: int, address: str) -> None:
        """Connect to a peer, now and whenever the connection breaks."""

    def hang_up(self, peer: int) -> None:
        """Stop dialling a peer."""

    def send(self, peer: int, frame: bytes) -> bool:
        """Queue a frame without blocking; False if there is no connection."""

    def receive(self, seconds: float) -> list[tuple[int, bytes]]:
        """(peer, frame) pairs. Waits until there is one, time is up or `wake` is called."""

    def wake(self) -> None:
        """End the current or the next wait in `receive`."""

    def close(self) -> None:
        """Release everything."""


class MemoryNetwork:
    """Joins nodes that are threads of one process. Override `carry` to lose or delay frames."""

    def __init__(self) -> None:
        self.queues: dict[int, queue.SimpleQueue[tuple[int, bytes] | None]] = {}

    def listen(self, endpoint: Endpoint) -> Transport:
        self.queues[endpoint.node] = queue.SimpleQueue()
        return _MemoryTransport(self, endpoint.node)

    def carry(self, source: int, target: int, frame: bytes) -> None:
        self.queues[target].put((source, frame))


class _MemoryTransport:
    address = ""

    def __init__(self, network: MemoryNetwork, node: int) -> None:
        self._network, self._node, self._queue = network, node, network.queues[node]

    def dial(self, peer: int, address: str) -> None:
        """Every node can already reach every other."""

    def hang_up(self, peer: int) -> None:
        """There is no connection to end."""

    def send(self, peer: int, frame: bytes) -> bool:
        self._network.carry(self._node, peer, frame)
        return True

    def receive(self, seconds: float) -> list[tuple[int, bytes]]:
        try:
            items = [self._queue.get(timeout=seconds)]
        except queue.Empty:
            return []
        items += [self._queue.get() for _ in range(self._queue.qsize())]
        return [item for item in items if item is not None]

    def wake(self) -> None:
        self._queue.put(None)

    def close(self) -> None:
        """Frames that come later are never read."""
