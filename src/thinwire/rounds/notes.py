"""Notes: what a rank has to tell all the others. They ride on a round's transfers, as JSON."""

import json
from dataclasses import dataclass

from thinwire.compress.wire import Bytes
from thinwire.errors import FrameError
from thinwire.net.message import Message

EPOCHS = 128  # A config's epoch travels in seven bits.


@dataclass(frozen=True)
class Note:
    """A field that is None does not travel."""

    done: bool | None = None
    """This rank has called `finish`."""
    checksum: int | None = None
    """Of the shared weights before this round."""
    signs: str | None = None
    """A sketch of the gradient, for the gain."""
    busy: float | None = None
    """The seconds for which the busiest of its links worked in a step."""
    overflow: bool | None = None
    """Its gradients are not finite."""
    new: list[tuple[str, int, int]] | None = None
    """The name, size and checksum of each tensor that it has begun to train."""
    claims: list[tuple[int, int]] | None = None
    """The number and checksum of each tensor whose shared weights it has overwritten."""
    loaded: list[float] | None = None
    """A sample of those, if `load_state_dict` wrote them."""

    # Only the leader's count.
    buffers: dict[str, str] | None = None
    ratio: tuple[float, str] | None = None
    """With its reason."""
    late: bool | None = None
    order: list[list[tuple[int, int]]] | None = None
    """For each transfer, its tensors as ranges."""

    @property
    def said(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def __or__(self, other: Note) -> Note:
        if self is NOTHING or other is NOTHING:  # As in most rounds.
            return other if self is NOTHING else self
        return Note(**self.said | other.said)  # type: ignore[arg-type]


NOTHING = Note()

type Notes = dict[int, Note]
"""By rank, in order. A rank with nothing to say is absent."""


def seal(update: bytes | memoryview, notes: Notes, epoch: int) -> tuple[bytes | memoryview, int]:
    """A message's payload and its mark."""
    told = {
        rank: said for rank, note in notes.items() if note is not NOTHING and (said := note.said)
    }
    if not told:
        return update, epoch % EPOCHS
    text = json.dumps(told, separators=(",", ":")).encode()
    return b"".join((update, text, len(text).to_bytes(4, "little"))), epoch % EPOCHS + EPOCHS


def unseal(message: Message) -> tuple[Bytes, Notes]:
    """A message's encoded update and its notes."""
    payload = memoryview(message.payload)
    if message.mark < EPOCHS:
        return payload, {}
    end = max(len(payload) - 4 - int.from_bytes(payload[-4:], "little"), 0)
    try:
        told = json.loads(bytes(payload[end:-4]))
        return payload[:end], {int(rank): Note(**said) for rank, said in told.items()}
    except ValueError, TypeError, AttributeError, RecursionError:
        raise FrameError(f"node {message.key.origin} sent a damaged note") from None
