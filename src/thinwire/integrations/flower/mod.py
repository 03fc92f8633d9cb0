"""The client's half: a mod that shows the app whole models and sends compressed updates."""

from collections.abc import Callable

from flwr.app import Context, Message, MessageType, RecordDict

from thinwire.compress.rules import Rule
from thinwire.errors import FrameError, InputError
from thinwire.integrations.flower.envelope import (
    KEY,
    Download,
    Upload,
    resend_request,
    seal,
    unseal,
)
from thinwire.integrations.flower.model import read_arrays, to_record
from thinwire.integrations.flower.replica import Replica
from thinwire.integrations.flower.sender import Sender


class ThinwireMod:
    """`ClientApp(mods=[ThinwireMod()])`, for a server that runs `ThinwireStrategy`.

    `ratio` is the weights' size as float32 ÷ the coded bytes of each upload; "auto" takes the
    server's. `rule` chooses what goes in them. Put it before any mod that reads the model.
    Messages that do not come from `ThinwireStrategy` pass untouched.
    """

    def __init__(self, *, ratio: float | str = "auto", rule: Rule | str = "entropy") -> None:
        self._follows = ratio == "auto"
        self._sender = Sender(1 if self._follows else ratio, rule)

    def __call__(
        self, message: Message, context: Context, call_next: Callable[[Message, Context], Message]
    ) -> Message:
        if not message.has_content() or KEY not in message.content:
            return call_next(message, context)
        try:
            download, content = unseal(message.content, Download)
            replica = Replica.load(context.state, download.session)
            replica.receive(download, content)
        except FrameError as error:
            return Message(resend_request(error), reply_to=message)
        content[download.key] = to_record(replica.model.arrays)
        reply = call_next(Message(content, metadata=message.metadata), context)  # type: ignore[call-overload]
        if reply.has_error():
            return reply

        upload = Upload(download.session, download.ticket)
        if message.metadata.message_type.partition(".")[0] == MessageType.TRAIN:
            key = _trained_key(reply.content, download.key)
            trained = read_arrays(reply.content.array_records[key])
            sender = Sender(download.ratio, self._sender.rule) if self._follows else self._sender
            step, exact = replica.send(trained, sender, context.node_id % 2**32)
            upload = Upload(download.session, download.ticket, key, step, exact)
        reply.content = seal(reply.content, upload, without=upload.key)
        # Last, because Flower keeps the context even when the app raises.
        replica.save(context.state)
        return reply


def _trained_key(content: RecordDict, received_as: str) -> str:
    keys = list(content.array_records)
    if received_as in keys:
        return received_as
    if len(keys) != 1:
        raise InputError(
            f"a training reply needs one ArrayRecord, or one named {received_as!r}; it has {keys}"
        )
    return keys[0]
