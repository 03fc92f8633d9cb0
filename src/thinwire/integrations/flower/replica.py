"""What a client remembers between messages: its copy of the model, and its residual."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, RecordDict

from thinwire.compress import wire
from thinwire.compress.compressor import Compressor, Controller
from thinwire.compress.feedback import take
from thinwire.compress.residual import HostResidual
from thinwire.errors import FrameError
from thinwire.integrations.flower.envelope import Download
from thinwire.integrations.flower.model import Arrays, Model, read_arrays, to_record
from thinwire.integrations.flower.sender import Sender

_COUNTERS, _MODEL, _RESIDUALS = "thinwire.counters", "thinwire.model", "thinwire.residuals"


@dataclass
class Replica:
    """A working copy: nothing in the node's state changes until `save`.

    A client cannot know whether its reply was used until the next message says so. So it keeps
    two residuals, each under the ticket of the update that left it: the last that it knows was
    accepted, and the last that it sent.
    """

    session: int
    ticket: int = 0
    version: int = 0
    model: Model = field(default_factory=lambda: Model({}, []))
    residuals: dict[str, np.ndarray] = field(default_factory=dict)
    controller: Controller = field(default_factory=Controller)

    @classmethod
    def load(cls, state: RecordDict, session: int) -> Replica:
        """The state of this session, which is empty if the node has not seen it."""
        saved: Any = state.config_records.get(_COUNTERS)
        if saved is None or saved["session"] != session:
            return cls(session)
        return cls(
            session,
            saved["ticket"],
            saved["version"],
            Model(read_arrays(state.array_records[_MODEL]), saved["exact"]),
            read_arrays(state.array_records[_RESIDUALS]),
            Controller(**{f.name: saved[f.name] for f in fields(Controller)}),
        )

    def save(self, state: RecordDict) -> None:
        counters = {"session": self.session, "ticket": self.ticket, "version": self.version}
        state[_MODEL] = to_record(self.model.arrays)
        state[_RESIDUALS] = to_record(self.residuals)
        state[_COUNTERS] = ConfigRecord(
            {**counters, **asdict(self.controller), "exact": list(self.model.exact)}
        )

    def receive(self, download: Download, content: RecordDict) -> None:
        """Become the server's model, bit for bit, or raise `FrameError`."""
        if download.ticket <= self.ticket:
            # Its word on which update was accepted is out of date.
            raise FrameError("the message is a repeat, or was overtaken by a later one")
        if download.whole:
            if download.key not in content.array_records:
                raise FrameError("the message lacks the model that it announces")
            model = Model(read_arrays(content.array_records[download.key]), download.exact_names)
        else:
            # After a lost reply this node is further on than the server knows.
            known = len(download.steps) - (download.version - self.version)
            if not self.version or known < 0:
                raise FrameError("this node does not hold the version that the updates start from")
            updates = (wire.decode(step, self.model.blocks) for step in download.steps[known:])
            model = self.model.moved(updates, self.model.unpack_exact(download.exact))
        if model.digest != download.digest:
            raise FrameError("this node's model differs from the server's")
        self.model, self.version, self.ticket = model, download.version, download.ticket
        # If neither residual matches, some of each may have been delivered: both must go.
        self.residuals = {t: r for t, r in self.residuals.items() if t == str(download.accepted)}

    def send(self, trained: Arrays, sender: Sender, seed: int) -> tuple[bytes, bytes]:
        """The coded step and the exact arrays that stand for `trained`."""
        self.model.check_layout(trained)
        residual = HostResidual(self.model.blocks.hi)
        residual.add(self.model.change_to(trained))
        for accepted in self.residuals.values():
            residual.add(accepted)
        compressor = Compressor(sender.rule, seed, self.controller)
        sent = take(residual, compressor, sender.budget(self.model.blocks.size))
        self.residuals[str(self.ticket)] = residual.values
        changed = self.model.changed_exact(trained)
        return sent.message, self.model.pack_exact(changed, changed)
