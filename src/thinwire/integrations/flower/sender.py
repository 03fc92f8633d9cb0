"""One end's options, and the step from its residual to a message."""

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np

from thinwire.compress import wire
from thinwire.compress.compressor import Compressor, Controller
from thinwire.compress.entries import Blocks, Update
from thinwire.compress.quantise import Quantised
from thinwire.compress.residual import HostResidual
from thinwire.compress.rules import RULES, Rule
from thinwire.errors import InputError


@dataclass(frozen=True)
class Sent:
    """A message, and the update that its receiver will decode."""

    message: bytes
    update: Update
    quantised: Quantised | None  # None if the message is lossless.

    def layer_bytes(self, blocks: Blocks) -> list[int]:
        """What each layer adds to the message, to the nearest byte or so."""
        if self.quantised is None:
            return (4 * blocks.hi).tolist()
        alone = (wire.encode(self.quantised, blocks, np.array([b])) for b in range(len(blocks)))
        return [len(message) - len(wire.EMPTY) for message in alone]


class Sender:
    """Compresses at a ratio, by a rule. It holds no state: a client's must live in its context."""

    def __init__(self, ratio: float | str, rule: Rule | str) -> None:
        if isinstance(ratio, bool) or not isinstance(ratio, Real) or not 1 <= ratio < math.inf:
            raise InputError(f"ratio must be 'auto' or a number of at least 1, not {ratio!r}")
        chosen = RULES.get(rule) if isinstance(rule, str) else rule
        if not isinstance(chosen, Rule) or isinstance(chosen, type):
            raise InputError(f"rule must be one of {', '.join(RULES)} or a rule, not {rule!r}")
        self.ratio: float = float(ratio)
        self.rule: Rule = chosen

    def send(self, residual: HostResidual, controller: Controller, seed: int) -> Sent:
        """The next message. The caller takes what it delivers from the residual."""
        blocks = Blocks.whole(residual.sizes)
        residual.measure()
        if self.ratio == 1 or not blocks.size:
            message, values = wire.dense_message(blocks.size)
            values[:] = residual.values
            return Sent(bytes(message), values, None)
        compressor = Compressor(self.rule, seed, controller)
        quantised = compressor.compress(residual, blocks, 4 * blocks.size / self.ratio)
        encoded = wire.encode(quantised, blocks, np.arange(len(blocks)))
        return Sent(encoded, quantised.entries, quantised)
