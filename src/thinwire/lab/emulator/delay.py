"""Latency and loss, in user space.

Many kernels lack netem, and an ordinary user often may not open a tap device. A packet socket needs
neither. Its ring of shared memory holds packets while this thread waits for a core, which a socket
buffer could not, as only the real root may make that large.
"""

import heapq
import itertools
import mmap
import random
import select
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import suppress

from thinwire.lab.emulator.layout import FRAME, Layout, address

# From linux/if_packet.h.
_SOL_PACKET, _RX_RING, _VERSION, _VNET_HDR, _TPACKET_V2 = 263, 5, 10, 15, 1
_SLOT = struct.Struct("IIIHHII")  # Status, length, length kept, frame and IP offsets, s, ns.
_FREE = bytes(4)
_IPV4 = 0x0800
_OFFLOADS = 10  # Bytes of a header that carries a pending checksum or segmentation through here.
_ADDRESSES = slice(_OFFLOADS + 26, _OFFLOADS + 34)

_SLOTS = 4096
_TICK = 0.0005  # The shortest sleep: waking for each packet would take several times the CPU.


class DelayLine:
    """Takes packets from a device, and sends them back through it when their route's time is up."""

    def __init__(self, layout: Layout, device: str) -> None:
        self._routes = {
            socket.inet_aton(address(route.source)) + socket.inet_aton(address(route.target)): route
            for route in layout.routes
            if route.impaired
        }
        self._soonest = min(route.delay for route in self._routes.values())
        self._slot_size = 1 << (max(layout.bundles) * FRAME + 128).bit_length()
        self._slot = 0
        self._sent, self._lateness = 0, 0.0
        block = max(self._slot_size, mmap.PAGESIZE)
        size = _SLOTS * self._slot_size
        self._socket = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
        self._socket.setsockopt(_SOL_PACKET, _VERSION, _TPACKET_V2)
        self._socket.setsockopt(_SOL_PACKET, _VNET_HDR, 1)
        ring = struct.pack("IIII", block, size // block, self._slot_size, _SLOTS)
        self._socket.setsockopt(_SOL_PACKET, _RX_RING, ring)
        self._ring = mmap.mmap(self._socket.fileno(), size)
        self._socket.bind((device, _IPV4))

    def run(self) -> None:
        """Serve until the process ends."""
        held: list[tuple[float, int, bytes]] = []
        order = itertools.count()
        chance = random.Random()
        arrivals = select.poll()
        arrivals.register(self._socket, select.POLLIN)
        while True:
            for arrived, packet in self._take():
                route = self._routes.get(packet[_ADDRESSES])
                if route and chance.random() >= route.loss:
                    heapq.heappush(held, (arrived + route.delay, next(order), packet))
            now = time.time()
            while held and held[0][0] <= now:
                due, _, packet = heapq.heappop(held)
                self._sent += 1
                self._lateness += now - due
                with suppress(OSError):  # A full backlog drops a packet, as any device may.
                    self._socket.send(packet)
            if held:
                # The kernel stamps arrivals, so they can lie in the ring until one may be due.
                pause = min(held[0][0] - time.time(), self._soonest, 4 * _TICK)
                time.sleep(max(pause, _TICK))
            else:
                arrivals.poll()

    def lateness(self) -> float:
        """The mean seconds that packets were held for too long, for want of a free core."""
        return self._lateness / max(self._sent, 1)

    def _take(self) -> Iterator[tuple[float, bytes]]:
        """The packets in the ring, each with the time at which it came."""
        for _ in range(_SLOTS):
            start = self._slot * self._slot_size
            if not self._ring[start] & 1:
                return
            _, length, kept, offset, _, seconds, nanoseconds = _SLOT.unpack_from(self._ring, start)
            packet = self._ring[start + offset - _OFFLOADS : start + offset + kept]
            self._ring[start : start + len(_FREE)] = _FREE
            self._slot = (self._slot + 1) % _SLOTS
            if kept == length:
                yield seconds + nanoseconds * 1e-9, packet
