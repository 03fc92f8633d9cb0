"""The server's side of the model: its versions, its residual, and the way from any to the last."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from thinwire.compress.compressor import Compressor
from thinwire.compress.feedback import Sent, peek
from thinwire.compress.residual import HostResidual, deviations, entropy
from thinwire.integrations.flower.model import Arrays, Model, is_statistic
from thinwire.integrations.flower.sender import Sender


class Broadcast:
    """Every client takes the same steps, so one residual serves them all, and they agree."""

    def __init__(self, model: Model, sender: Sender) -> None:
        self.model = model
        self.version = 1
        self.entropy = np.zeros(len(model.coded))
        """Of what was waiting in each layer at the last step, in nats."""
        self.sender = sender
        self._compressor = Compressor(sender.rule)
        self._residual = HostResidual(model.blocks.hi)
        self._steps: deque[bytes] = deque()
        self._changed_at: dict[str, int] = {}

    def publish(self, aggregate: Arrays, replies: Sequence[Arrays]) -> Sent:
        """Move the model towards `aggregate`, by as much as one message carries."""
        old = self.model
        old.check_layout(aggregate)
        exact = old.changed_exact({n: _settle(n, old, aggregate[n], replies) for n in old.exact})
        self._residual.add(old.change_to(aggregate))
        sent = peek(self._residual, self._compressor, self.sender.budget(old.blocks.size))
        self.entropy = entropy(deviations(self._residual)[1])
        self.model = old.moved([sent.update], exact)
        # Not `sent.update`: what half-precision weights round away must stay in the residual.
        self._residual.add(old.change_to(self.model.arrays), -1)
        self.version += 1
        self._changed_at |= dict.fromkeys(exact, self.version)
        self._steps.append(sent.message)
        # A node that is further behind is served more cheaply by the whole model.
        whole = sum(old.arrays[name].nbytes for name in old.coded)
        while len(self._steps) > 1 and sum(map(len, self._steps)) > whole:
            self._steps.popleft()
        return sent

    def since(self, version: int) -> tuple[list[bytes], bytes] | None:
        """The steps and the exact arrays that a holder of `version` lacks; None if too many."""
        first = len(self._steps) - (self.version - version)
        if first < 0:
            return None
        names = {name for name, at in self._changed_at.items() if at > version}
        return list(self._steps)[first:], self.model.pack_exact(self.model.arrays, names)

    def flushed(self) -> Model:
        """The model with the residual added."""
        return self.model.moved([self._residual.values], {})


def _settle(name: str, old: Model, aggregate: np.ndarray, replies: Sequence[Arrays]) -> np.ndarray:
    """Hold integers and running statistics within the range that the clients reported.

    Flower's strategies treat them as weights: FedAvg turns integers into floats, which loses
    large ones, and FedAdam's momentum can carry a variance below zero.
    """
    dtype = old.arrays[name].dtype
    if not replies or not (dtype.kind in "biu" or is_statistic(name)):
        return aggregate
    reported = np.stack([reply[name] for reply in replies])
    low, high = reported.min(axis=0), reported.max(axis=0)
    with np.errstate(invalid="ignore"):  # What overflows is out of range, and is not chosen.
        inside = np.asarray(aggregate if dtype.kind == "f" else np.rint(aggregate)).astype(dtype)
    return np.where(aggregate <= low, low, np.where(aggregate >= high, high, inside))
