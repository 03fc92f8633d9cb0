"""Exactly-once delivery to one peer, over paths that may lose, repeat or reorder frames.

A reconnection loses whatever was in flight. So frames are numbered, and kept until they are
acknowledged; a receiver that sees a gap asks for everything from there on again (go-back-N).
"""

import heapq
import math
import struct
import time
from collections import deque
from collections.abc import Callable

from thinwire.errors import FrameError
from thinwire.net.stopwatch import Stopwatch

_HEADER = struct.Struct("<BII")  # Flags, this frame's number, the next number that we expect.
DATA, _ASK, _AGAIN = 1, 2, 4
_WRAP = 1 << 32
_ACK_FRAMES, _ACK_BYTES = 256, 8 << 20  # Bound what a sender keeps on a one-way link.

Urgency = tuple[int, int]
URGENT: Urgency = (-1, 0)
Contents = tuple[bytes, bytes | memoryview]  # A header and its data, joined only as they leave.


class SendQueue:
    """What the peer has yet to confirm: frames in flight, and those that wait for the window."""

    def __init__(self) -> None:
        self.window = math.inf
        """The most bytes in flight. What waits here can still be overtaken by what is urgent."""
        self.waiting: list[tuple[Urgency, int, Contents]] = []
        self.unacknowledged: deque[Contents] = deque()
        self.in_flight = self.next = self._queued = 0

    def push(self, urgency: Urgency, contents: Contents) -> None:
        self._queued += 1
        heapq.heappush(self.waiting, (urgency, self._queued, contents))

    def keep_urgent(self) -> None:
        """Drop all else that has not left yet."""
        self.waiting = sorted(item for item in self.waiting if item[0] == URGENT)


class Link:
    """One end of the conversation with `peer`. `carry(peer, frame)` says whether a frame left."""

    def __init__(self, peer: int, carry: Callable[[int, bytes], bool]) -> None:
        self.peer, self._carry = peer, carry
        self.queue, self.stopwatch = SendQueue(), Stopwatch()
        self.bytes_sent = self.bytes_received = 0
        """Over the connection to this peer, whoever the frames were for. The owner counts them."""
        self.idle = math.inf
        """Seconds since a frame left. The owner adds to it."""
        self._expected = self._owed_frames = self._owed_bytes = 0
        self._asked_again = False

    @property
    def settled(self) -> bool:
        """Whether the peer has confirmed everything."""
        return not self.queue.waiting and not self.queue.unacknowledged

    def send(self, urgency: Urgency, contents: Contents) -> None:
        """Queue a frame. The least `urgency` leaves first."""
        queue = self.queue
        if queue.waiting or queue.in_flight >= queue.window:
            queue.push(urgency, contents)
        else:
            self._transmit(contents)

    def start_timing(self) -> None:
        """Have each frame acknowledged at once, until the stopwatch is stopped."""
        self.stopwatch.start()
        self._transmit((b"", b""))

    def acknowledge(self, ask: bool = False) -> None:
        """Show how far we have got; `ask` for the same in return."""
        self._emit(_ASK if ask else 0, self.queue.next)

    def receive(self, frame: bytes) -> memoryview | None:
        """The frame's contents, if it is the next one in order."""
        if len(frame) < _HEADER.size:
            raise FrameError("a frame is shorter than its header")
        flags, number, expected = _HEADER.unpack_from(frame)
        queue = self.queue
        if queue.unacknowledged:
            self._confirm(expected, again=flags & _AGAIN)
        ahead = (number - self._expected) % _WRAP
        fresh = flags & DATA and not ahead
        if fresh:
            self._expected = (number + 1) % _WRAP
            self._asked_again = False
            self._owed_frames += 1
            self._owed_bytes += len(frame)
        # A request can be lost too, so each acknowledgement that shows the gap repeats it.
        if 0 < ahead < _WRAP // 2 and (not self._asked_again or not flags & (DATA | _AGAIN)):
            self._asked_again = True
            self._emit(_AGAIN, queue.next)
        elif flags & _ASK or self._owed_frames >= _ACK_FRAMES or self._owed_bytes >= _ACK_BYTES:
            self.acknowledge()
        while queue.waiting and queue.in_flight < queue.window:
            self._transmit(heapq.heappop(queue.waiting)[2])
        return memoryview(frame)[_HEADER.size :] if fresh else None

    def _confirm(self, expected: int, again: int) -> None:
        queue, frames = self.queue, self.queue.unacknowledged
        confirmed = (expected - queue.next + len(frames)) % _WRAP
        if confirmed > len(frames):
            return  # It was overtaken by a later acknowledgement.
        for back in range(confirmed, 0, -1):
            if self.stopwatch.pending:
                self.stopwatch.confirmed((expected - back) % _WRAP, time.perf_counter())
            header, data = frames.popleft()
            queue.in_flight -= len(header) + len(data)
        if again:
            for offset, contents in enumerate(frames):
                self._emit(DATA, (expected + offset) % _WRAP, contents)

    def _transmit(self, contents: Contents) -> None:
        queue, timed = self.queue, self.stopwatch.running
        queue.unacknowledged.append(contents)
        queue.in_flight += len(contents[0]) + len(contents[1])
        if timed:
            self.stopwatch.sent(queue.next, time.perf_counter())
        asks = timed or queue.in_flight > queue.window / 3
        self._emit(DATA | _ASK * asks, queue.next, contents)
        queue.next = (queue.next + 1) % _WRAP

    def _emit(self, flags: int, number: int, contents: Contents = (b"", b"")) -> None:
        frame = b"".join((_HEADER.pack(flags, number, self._expected), *contents))
        if self._carry(self.peer, frame):
            self.idle = self._owed_frames = self._owed_bytes = 0
