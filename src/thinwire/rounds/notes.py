"""Notes: small JSON values that ride on a round's first transfer, to all ranks."""

import json
from typing import Any

from thinwire.compress.wire import Bytes
from thinwire.errors import FrameError
from thinwire.net.message import Message
from thinwire.rounds.transfers import VERSIONS

Note = dict[str, Any]
Notes = dict[int, Note]
"""By rank. A rank with nothing to say is absent."""


def seal(update: bytes | memoryview, notes: Notes, version: int) -> tuple[bytes | memoryview, int]:
    """A message's payload and its mark."""
    if not notes:
        return update, version % VERSIONS
    text = json.dumps(notes, separators=(",", ":")).encode()
    return b"".join((update, text, len(text).to_bytes(4, "little"))), version % VERSIONS + VERSIONS


def unseal(message: Message) -> tuple[Bytes, Notes]:
    """A message's encoded update and its notes."""
    payload = memoryview(message.payload)
    if message.mark < VERSIONS:
        return payload, {}
    end = len(payload) - 4 - int.from_bytes(payload[-4:], "little")
    try:
        notes = json.loads(bytes(payload[max(end, 0) : -4]))
        return payload[: max(end, 0)], {int(rank): dict(note) for rank, note in notes.items()}
    except ValueError, TypeError, AttributeError, RecursionError:
        raise FrameError(f"node {message.key.origin} sent a damaged note") from None


def said(notes: Notes, topic: str) -> dict[int, Any]:
    """What each rank said on one topic, in rank order."""
    return {rank: notes[rank][topic] for rank in sorted(notes) if topic in notes[rank]}
