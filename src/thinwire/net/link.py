"""Exactly-once delivery to one neighbour, over a transport that may lose frames.

A reconnection loses whatever was in flight. So frames are numbered, and kept until they are
acknowledged; a receiver that sees a gap asks for everything from there on again.
"""

import heapq
import math
import struct
import time
from collections import deque

from thinwire.errors import FrameError
from thinwire.net.stopwatch import Stopwatch
from thinwire.net.transport import Transport

_HEADER = struct.Struct("<BII")  # Flags, this frame's number, the next number that we expect.
_DATA, _ASK, _AGAIN = 1, 2, 4
_WRAP = 1 << 32
_ACK_FRAMES, _ACK_BYTES = 256, 8 << 20  # Bound what a sender keeps on a one-way link.

Parts = tuple[bytes | memoryview, ...]


class Link:
    """One end of the conversation with `peer`."""

    def __init__(self, peer: int, transport: Transport) -> None:
        self.peer, self._transport = peer, transport
        self.window = math.inf
        """The most bytes in flight. What waits here can still be overtaken by what is urgent."""
        self.bytes_sent = self.bytes_received = 0
        self.heard: float | None = None
        self.spoke = -math.inf
        self.stopwatch = Stopwatch()
        self._waiting: list[tuple[tuple[int, int], int, Parts]] = []
        self._unacknowledged: deque[Parts] = deque()
        self._in_flight = self._queued = self._next = self._expected = 0
        self._owed_frames = self._owed_bytes = 0
        self._asked_again = False

    @property
    def settled(self) -> bool:
        """Whether the peer has confirmed everything."""
        return not self._waiting and not self._unacknowledged

    def send(self, urgency: tuple[int, int], parts: Parts) -> None:
        """Queue the frame made of `parts`. The least `urgency` leaves first."""
        self._queued += 1
        heapq.heappush(self._waiting, (urgency, self._queued, parts))
        self._pump()

    def start_timing(self) -> None:
        """Have each frame acknowledged at once, until the stopwatch is stopped."""
        self.stopwatch.start()
        self._transmit(())

    def beat(self, ask: bool = False) -> None:
        """Show that we are alive, and how far we have got; `ask` for the same in return."""
        self._emit(_ASK if ask else 0, self._next, ())

    def receive(self, frame: bytes) -> memoryview | None:
        """The frame's contents, if it is the next one in order."""
        if len(frame) < _HEADER.size:
            raise FrameError("a frame is shorter than its header")
        flags, number, expected = _HEADER.unpack_from(frame)
        self.heard = time.monotonic()
        self.bytes_received += len(frame)
        confirmed = (expected - self._next + len(self._unacknowledged)) % _WRAP
        if confirmed <= len(self._unacknowledged):
            for back in range(confirmed, 0, -1):
                self.stopwatch.confirmed((expected - back) % _WRAP, time.perf_counter())
                self._in_flight -= sum(map(len, self._unacknowledged.popleft()))
            if flags & _AGAIN:
                for offset, parts in enumerate(self._unacknowledged):
                    self._emit(_DATA, expected + offset, parts)
        ahead = (number - self._expected) % _WRAP
        fresh = bool(flags & _DATA) and not ahead
        if fresh:
            self._expected = (self._expected + 1) % _WRAP
            self._asked_again = False
            self._owed_frames += 1
            self._owed_bytes += len(frame)
        # A request can be lost too, so each heartbeat that shows the gap repeats it.
        if 0 < ahead < _WRAP // 2 and (not self._asked_again or not flags & (_DATA | _AGAIN)):
            self._asked_again = True
            self._emit(_AGAIN, self._next, ())
        elif flags & _ASK or self._owed_frames >= _ACK_FRAMES or self._owed_bytes >= _ACK_BYTES:
            self.beat()
        self._pump()
        return memoryview(frame)[_HEADER.size :] if fresh else None

    def _pump(self) -> None:
        while self._waiting and self._in_flight < self.window:
            self._transmit(heapq.heappop(self._waiting)[2])

    def _transmit(self, parts: Parts) -> None:
        self._unacknowledged.append(parts)
        self._in_flight += sum(map(len, parts))
        self.stopwatch.sent(self._next, time.perf_counter())
        asks = self.stopwatch.running or self._in_flight > self.window / 3
        self._emit(_DATA | _ASK * asks, self._next, parts)
        self._next = (self._next + 1) % _WRAP

    def _emit(self, flags: int, number: int, parts: Parts) -> None:
        frame = b"".join((_HEADER.pack(flags, number % _WRAP, self._expected), *parts))
        if self._transport.send(self.peer, frame):
            self.spoke = time.monotonic()
            self.bytes_sent += len(frame)
            self._owed_frames = self._owed_bytes = 0
