"""Exchanges that all members make at the same point, for starting and ending a run."""

import json
import zlib
from collections.abc import Sequence
from typing import Any

from thinwire.net.mesh import Mesh
from thinwire.net.message import Key, Kind

_ALL_PAIRS = 8  # Larger groups gather through node 0: one more hop, but far fewer messages.
_FAN_BYTES = 32_768  # A broadcast has as many children a node as this pays for, and at least two.


class Group:
    """Nodes 0 to `size` - 1 of a mesh. Groups on one mesh differ in `channel`."""

    def __init__(self, mesh: Mesh, size: int, channel: int) -> None:
        self.mesh, self.node, self.size = mesh, mesh.node, size
        self._channel, self._count = channel, 0
        self._others = [node for node in range(size) if node != self.node]

    def _key(self, origin: int) -> Key:
        return Key(Kind.CONTROL, origin, self._count, self._channel)

    def gather_bytes(self, payload: bytes | memoryview) -> list[bytes | memoryview]:
        """Every member's payload, in order."""
        self._count += 1
        for node in self._others:
            self.mesh.send(node, self._key(self.node), payload)
        messages = self.mesh.mailbox.take([self._key(node) for node in self._others])
        payloads = [message.payload for message in messages]
        payloads.insert(self.node, payload)
        return payloads

    def gather(self, value: Any = None) -> list[Any]:
        """Every member's value, through JSON. No member returns before all have called."""
        text = json.dumps(value).encode()
        if self.size <= _ALL_PAIRS:
            return [json.loads(bytes(data)) for data in self.gather_bytes(text)]
        self._count += 1
        if self.node:
            self.mesh.send(0, self._key(self.node), text)
            return self.broadcast(None, 0)
        messages = self.mesh.mailbox.take([self._key(node) for node in self._others])
        texts = [text, *(bytes(message.payload) for message in messages)]
        return self.broadcast(list(map(json.loads, texts)), 0)

    def broadcast(self, value: Any, source: int) -> Any:
        """The source's value, through JSON.

        It goes down a tree, so that the source sends no more than any other member does.
        """
        self._count += 1
        key = self._key(source)
        data: bytes | memoryview
        if self.node == source:
            data = zlib.compress(json.dumps(value, separators=(",", ":")).encode())
        else:
            data = self.mesh.mailbox.take([key])[0].payload
        fan, place = max(_FAN_BYTES // len(data), 2), (self.node - source) % self.size
        for child in range(fan * place + 1, min(fan * (place + 1) + 1, self.size)):
            self.mesh.send((source + child) % self.size, key, data)
        return json.loads(zlib.decompress(data))

    def pass_along(self, chain: Sequence[int], data: memoryview) -> None:
        """Copy the first node's `data` into that of the others, each of which feeds the next.

        It goes in slices, so that a long chain takes about as long as one hop.
        """
        step = max(len(data) // 64, 16384)
        place = chain.index(self.node) if self.node in chain else None
        for start in range(0, len(data), step):
            self._count += 1
            if place is None:
                continue
            if place > 0:
                (message,) = self.mesh.mailbox.take([self._key(chain[place - 1])])
                data[start : start + step] = message.payload
            if place + 1 < len(chain):
                part = bytes(data[start : start + step])
                self.mesh.send(chain[place + 1], self._key(self.node), part)
