"""A reliable link to every other node, whether or not there is a connection to it.

The frames of a link that is down go through other nodes, in a tunnel. They keep their numbers, so
whatever the link carries still arrives exactly once, and those nodes need remember nothing.
"""

import logging
import struct
from collections.abc import Collection, Iterable, Sequence

from thinwire.errors import FrameError
from thinwire.net.link import DATA, Link
from thinwire.net.linkstate import PULSES, LinkState
from thinwire.net.transport import Transport

_log = logging.getLogger("thinwire")
_HEARTBEAT, _TUNNEL = b"\x08", b"\x10"  # First bytes that no frame of a link has.
_ENVELOPE = struct.Struct("<cHHH")  # _TUNNEL, the source, the target, the hops that are left.
_GREETING_SECONDS, _ASKING_SECONDS = 0.25, 1.0


class Links:
    """Only the network thread may call it."""

    def __init__(self, node: int, labels: Sequence[str], transport: Transport, timeout: float):
        self.node, self.labels, self.transport, self.timeout = node, labels, transport, timeout
        self.to = {peer: Link(peer, self._carry) for peer in range(len(labels)) if peer != node}
        self.state = LinkState(node, [frozenset(range(len(labels)))] * len(labels))
        self.connected = False
        """Until then peers are greeted, and their silence means nothing."""
        self._heard: set[int] = set()  # Since the last tick.
        self._since_heartbeat = 0.0
        self._advertised = b""

    @property
    def neighbours(self) -> list[int]:
        """The peers to which there is a connection, though it may be down."""
        return [peer for peer in self.to if peer in self.state.neighbours[self.node]]

    @property
    def present(self) -> list[Link]:
        """The links to the peers that are still in the run."""
        return [link for peer, link in self.to.items() if peer not in self.state.gone]

    def connect(self, neighbours: Sequence[Collection[int]]) -> None:
        """Keep the connections between these neighbours, and begin to watch them."""
        gone, self.state = self.state.gone, LinkState(self.node, neighbours)
        self.connected = True
        self.exclude(gone)
        for peer in self.to.keys() - neighbours[self.node]:
            self.transport.hang_up(peer)

    def exclude(self, nodes: Iterable[int]) -> None:
        """Neither send to these nodes nor listen to them, ever again."""
        before = self.state.detours
        self.state.exclude(nodes)
        self._resume(before)

    def receive(self, peer: int, frame: bytes) -> memoryview | None:
        """What the frame delivers, which is empty if it was data on its way to another node."""
        if peer in self.state.gone:
            return None
        link, first = self.to[peer], frame[:1]
        link.bytes_received += len(frame)
        self._heard.add(peer)
        if first == _TUNNEL:
            return self._unwrap(frame)
        if first != _HEARTBEAT:
            return link.receive(frame)
        if self.connected:
            before = self.state.detours
            self.state.merge(frame[1:])
            self._resume(before)
        return None

    def tick(self, seconds: float) -> dict[int, int]:
        """Let this much time pass. Returns the lost nodes, as `LinkState.tick` does."""
        pulse, state = self.timeout / PULSES, self.state
        for link in self.present:
            link.idle += seconds
            if link.settled:
                due = not (self.connected or link.bytes_received) and link.idle > _GREETING_SECONDS
            else:
                due = link.idle >= min(pulse, _ASKING_SECONDS)
            if due:
                link.acknowledge(ask=True)
        if not self.connected:
            return {}
        before, silent = state.detours, state.silent
        # If this machine slept, that silence was not the peers'.
        lost = state.tick(min(seconds / pulse, 2.0), self._heard)
        self._heard.clear()
        self._resume(before)
        for peer in (silent ^ state.silent) - state.gone:
            level, word = (
                (logging.INFO, "up again") if peer in silent else (logging.WARNING, "down")
            )
            _log.log(level, "%s: the link to %s is %s", *self._names(peer), word)
        self._since_heartbeat += seconds
        if self._since_heartbeat >= pulse or state.adverts != self._advertised:
            self._since_heartbeat, self._advertised = 0.0, state.adverts
            for peer in set(self.neighbours) - state.gone:
                self._send(peer, _HEARTBEAT + state.adverts)
        return lost

    def _names(self, peer: int) -> tuple[str, str]:
        return self.labels[self.node], self.labels[peer]

    def _resume(self, before: dict[int, int]) -> None:
        """Find out at once what was lost on the paths that have just been given up."""
        if (detours := self.state.detours) is not before:
            for link in self.present:
                if detours.get(link.peer) != before.get(link.peer) and not link.settled:
                    link.acknowledge(ask=True)

    def _carry(self, peer: int, frame: bytes) -> bool:
        state = self.state
        if peer in state.detours:
            envelope = _ENVELOPE.pack(_TUNNEL, self.node, peer, len(self.labels))
            return self._send(state.detours[peer], envelope + frame)
        return peer not in state.gone and self._send(peer, frame)

    def _send(self, peer: int, frame: bytes) -> bool:
        if sent := self.transport.send(peer, frame):
            self.to[peer].bytes_sent += len(frame)
        return sent

    def _unwrap(self, frame: bytes) -> memoryview | None:
        if len(frame) <= _ENVELOPE.size:
            raise FrameError("a tunnel's frame is empty")
        _, source, target, hops = _ENVELOPE.unpack_from(frame)
        inner, state = frame[_ENVELOPE.size :], self.state
        if max(source, target) >= len(self.labels) or source == target:
            raise FrameError(f"there is no tunnel from node {source} to node {target}")
        if source in state.gone or target in state.gone:
            return None
        if target == self.node:
            return self.to[source].receive(inner)
        if hops:  # While nodes differ on what is down, a frame can go in circles.
            envelope = _ENVELOPE.pack(_TUNNEL, source, target, hops - 1)
            self._send(state.detours.get(target, target), envelope + inner)
        return memoryview(b"") if inner[0] & DATA else None
