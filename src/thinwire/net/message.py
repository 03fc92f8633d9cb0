"""Messages between any two nodes, and the pieces in which they travel."""

import struct
from enum import IntEnum
from typing import NamedTuple

from thinwire.errors import FrameError

NO_TREE = 0xFFFF
MAX_PIECE = 2**20


class Kind(IntEnum):
    ROUND = 0  # An update for all workers.
    UP = 1  # An update on its way to be merged.
    CONTROL = 2  # Part of a collective.
    PROGRAM = 3  # Tells a relay how updates are cut up.
    PROBE = 4  # Asks for an ECHO once it has arrived.
    ECHO = 5
    NOTICE = 6  # A node has left, or the run has failed and its survivors pool what they hold.
    RESIDUAL = 7  # Asks a server for its merge residual, or is the reply.
    USAGE = 8  # Asks which of some tensors have a gradient.


class Key(NamedTuple):
    """Names a message. The kind says what `round` and `slot` count."""

    kind: int
    origin: int
    round: int
    slot: int = 0


class Message(NamedTuple):
    key: Key
    mark: int  # One byte for the sender's own use.
    payload: bytes | memoryview
    arrived: float


class Piece(NamedTuple):
    """`data` lies at `offset` in a message of `total` bytes.

    It is on its way to `target`, which passes it on along `tree` unless that is NO_TREE.
    """

    key: Key
    mark: int
    target: int
    tree: int
    offset: int
    total: int
    data: memoryview

    def header(self, target: int) -> bytes:
        (kind, origin, number, slot), mark, _, tree, offset, total, data = self
        if len(data) == total:
            return _WHOLE.pack(kind, origin, number, slot, mark, target, tree)
        return _PART.pack(kind | _IS_PART, origin, number, slot, mark, target, tree, offset, total)

    @classmethod
    def parse(cls, frame: memoryview) -> Piece:
        layout = _PART if frame and frame[0] & _IS_PART else _WHOLE
        if len(frame) < layout.size:
            raise FrameError("a piece is shorter than its header")
        kind, origin, number, slot, mark, target, tree, *place = layout.unpack_from(frame)
        data = frame[layout.size :]
        offset, total = place or (0, len(data))
        if kind & ~_IS_PART >= _KINDS or offset + len(data) > total:
            raise FrameError("a piece has an unknown kind, or lies outside its message")
        key = Key(kind & ~_IS_PART, origin, number, slot)
        return cls(key, mark, target, tree, offset, total, data)


_WHOLE, _PART = struct.Struct("<BHIHBHH"), struct.Struct("<BHIHBHHQQ")
_IS_PART, _KINDS = 0x80, len(Kind)


class Assembler:
    """Puts messages together. It holds only what has arrived, whatever size a piece claims."""

    def __init__(self) -> None:
        self._partial: dict[Key, tuple[int, dict[int, memoryview]]] = {}

    def add(self, piece: Piece) -> bytes | memoryview | None:
        """The whole message, if this was its last piece."""
        if len(piece.data) == piece.total:
            return piece.data
        size, parts = self._partial.pop(piece.key, (0, {}))
        size += len(piece.data) - len(parts.get(piece.offset, b""))
        parts[piece.offset] = piece.data
        if size < piece.total:
            self._partial[piece.key] = size, parts
            return None
        return memoryview(bytearray().join(parts[offset] for offset in sorted(parts)))
