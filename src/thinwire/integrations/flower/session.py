"""The server's dealings with each node: what it holds, what it was asked, what it answered."""

import secrets
from dataclasses import dataclass, replace
from logging import WARNING

import numpy as np
from flwr.app import ArrayRecord, Message
from flwr.common import log

from thinwire.compress import wire
from thinwire.compress.entries import Update
from thinwire.errors import FrameError, InputError
from thinwire.integrations.flower.broadcast import Broadcast
from thinwire.integrations.flower.envelope import KEY, Download, Upload, refusal, seal, unseal
from thinwire.integrations.flower.model import Arrays, is_statistic, to_record
from thinwire.integrations.flower.traffic import Traffic, record_bytes


@dataclass(frozen=True)
class Contribution:
    """One node's decoded update. `exact` has every exact array, changed or not."""

    node: int
    ticket: int
    update: Update
    exact: Arrays


class Session:
    """Lasts for as long as each model descends from the one before."""

    def __init__(self, broadcast: Broadcast) -> None:
        self.broadcast = broadcast
        self._id = secrets.randbits(62)  # Leaves the app's seeded generators alone.
        self._tickets = 0
        self._holds: dict[int, int] = {}  # A version that the node has, or has passed.
        self._accepted: dict[int, int] = {}
        self._published = to_record(broadcast.model.arrays)
        self.begin()

    def begin(self) -> None:
        """Open an exchange. Replies to earlier ones no longer count."""
        self.traffic = Traffic()
        self.contributions: list[Contribution] = []
        self._asked: dict[int, tuple[Message, int]] = {}
        self._answered: set[int] = set()

    def published(self) -> ArrayRecord:
        """The model that up-to-date nodes hold."""
        return ArrayRecord(dict(self._published))

    def has_published(self, arrays: ArrayRecord) -> bool:
        return list(arrays.items()) == list(self._published.items())

    def commit(self) -> None:
        """Record that this exchange's contributions went into the newest version."""
        self._accepted |= {each.node: each.ticket for each in self.contributions}
        self._published = to_record(self.broadcast.model.arrays)

    def wrap(self, plain: Message) -> Message:
        """The message with what its node lacks in place of the model."""
        node, broadcast = plain.metadata.dst_node_id, self.broadcast
        key = next((k for k, r in plain.content.array_records.items() if self.has_published(r)), "")
        if not key:
            log(WARNING, "thinwire: the message to node %d lacks the model; sent as it is", node)
            self.traffic.down += record_bytes(plain)
            return plain
        if node in self._asked:
            raise InputError(f"the strategy sends node {node} the model twice in one exchange")
        self._tickets += 1
        self._asked[node] = plain, self._tickets
        accepted, model = self._accepted.get(node, 0), broadcast.model
        ratio, version = broadcast.sender.ratio, broadcast.version
        download = Download(self._id, self._tickets, accepted, key, ratio, version, model.digest)
        if lacks := broadcast.since(self._holds.get(node, 0)):
            content = seal(plain.content, replace(download, steps=lacks[0], exact=lacks[1]), key)
        else:
            download = replace(download, whole=True, exact_names=list(model.exact))
            content = seal(plain.content, download, without="")
            self.traffic.whole_models += 1
        about = plain.metadata
        message = Message(content, node, about.message_type, ttl=about.ttl, group_id=about.group_id)
        self.traffic.down += record_bytes(message)
        return message

    def rewrap(self, node: int) -> Message:
        """This exchange's message again, with the whole model."""
        self._holds.pop(node, None)
        return self.wrap(self._asked.pop(node)[0])

    def awaits(self, node: int) -> bool:
        """Whether the node was sent the model in this exchange, and has given no usable reply."""
        return node in self._asked and node not in self._answered

    def unwrap(self, reply: Message) -> Message:
        """The reply as a plain client would have sent it, or an error if it cannot be used."""
        node = reply.metadata.src_node_id
        self.traffic.up += record_bytes(reply)
        if reply.has_error() or (node not in self._asked and KEY not in reply.content):
            return reply
        try:
            upload, content = unseal(reply.content, Upload)
            expected = (self._id, self._asked[node][1]) if self.awaits(node) else None
            if (upload.session, upload.ticket) != expected:
                raise FrameError("it is a repeat, or answers an earlier message")
            if upload.key:
                content[upload.key] = self._decode(node, upload)
        except FrameError as error:
            reason = f"thinwire dropped the reply of node {node}: {error}"
            return Message(refusal(reason), metadata=reply.metadata)  # type: ignore[call-overload]
        self._answered.add(node)
        self._holds[node] = self.broadcast.version
        return Message(content, metadata=reply.metadata)  # type: ignore[call-overload]

    def _decode(self, node: int, upload: Upload) -> ArrayRecord:
        model = self.broadcast.model
        update, changed = wire.decode(upload.step, model.blocks), model.unpack_exact(upload.exact)
        with np.errstate(over="ignore"):
            arrays = model.moved([update], changed).arrays
        for name in [*model.coded, *filter(is_statistic, changed)]:
            if not np.isfinite(arrays[name]).all():
                raise FrameError(f"its {name!r} is not finite")
        exact = {name: arrays[name] for name in model.exact}
        self.contributions.append(Contribution(node, upload.ticket, update, exact))
        return to_record(arrays)
