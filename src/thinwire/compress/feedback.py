"""Error feedback on the host: a message from a residual, which keeps what does not fit."""

from dataclasses import dataclass

import numpy as np

from thinwire.compress import wire
from thinwire.compress.budget import dense_bytes
from thinwire.compress.compressor import Compressor
from thinwire.compress.entries import Blocks, Update
from thinwire.compress.quantise import Quantised
from thinwire.compress.residual import HostResidual


@dataclass(frozen=True)
class Sent:
    """A message with a block for each tensor, and the update that its receiver will decode."""

    message: bytes
    update: Update
    quantised: Quantised | None  # None if the message is lossless.

    def layer_bytes(self, blocks: Blocks) -> list[int]:
        """What each layer adds to the message, to the nearest byte or so."""
        if self.quantised is None:
            return [dense_bytes(size) for size in blocks.hi.tolist()]
        alone = (wire.encode(self.quantised, blocks, np.array([b])) for b in range(len(blocks)))
        return [len(message) - len(wire.EMPTY) for message in alone]


def peek(residual: HostResidual, compressor: Compressor, budget: float | None) -> Sent:
    """The next message, of about `budget` bytes or else lossless. The values stay as they are."""
    blocks = Blocks.whole(residual.sizes)
    residual.measure()
    if budget is None or not blocks.size:
        message, values = wire.dense_message(blocks.size)
        values[:] = residual.values
        return Sent(bytes(message), values, None)
    quantised = compressor.compress(residual, blocks, budget)
    return Sent(wire.encode(quantised, blocks, blocks.tensor), quantised.entries, quantised)


def take(residual: HostResidual, compressor: Compressor, budget: float | None) -> Sent:
    """As `peek`, and what the message delivers leaves the residual."""
    sent = peek(residual, compressor, budget)
    residual.add(sent.update, -1)
    return sent
