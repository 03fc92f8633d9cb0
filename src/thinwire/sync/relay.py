"""A node that trains nothing: it forwards, and sums where the plan says so."""

from __future__ import annotations

import json

from thinwire.compress.warm import warm_up
from thinwire.errors import InputError, ThinwireError
from thinwire.net.message import Kind, Message
from thinwire.net.rendezvous import invited, meet
from thinwire.net.seat import Seat, find_seat
from thinwire.sync.merger import Merger
from thinwire.sync.program import merge_program
from thinwire.sync.startup import Joining, closing_on_error

_PATIENCE = 1e6


def stand_by(timeout: float, insecure: bool) -> None:
    """Serve if the run asks for this node, however late. It need not."""
    seat = find_seat(_PATIENCE, insecure, relay=True)
    if invited(seat):
        serve(timeout, insecure, seat)


def serve(timeout: float = 60.0, insecure: bool = False, seat: Seat | None = None) -> None:
    """Take part in one run, as the node that THINWIRE_NODE names, until its workers leave."""
    seat = seat or find_seat(timeout, insecure, relay=True)
    if not seat.name:
        raise InputError("set THINWIRE_NODE to this relay's or server's name in the topology")
    warm_up()
    mesh, _ = meet(seat, (), timeout, float("inf"), insecure)
    with closing_on_error(mesh):
        joining = Joining(mesh)
        joining.agree(None, 0.0)
        merger = Merger(mesh, joining.share_routes(None), joining.shares)

        def learn(message: Message) -> None:
            version, sizes, chunks = json.loads(bytes(message.payload))
            merger.learn(merge_program(version, sizes, [tuple(chunk) for chunk in chunks]))

        mesh.handlers[Kind.PROGRAM] = learn
        joining.everyone.gather()
        mesh.mailbox.wait_until(mesh.all_workers_left)
        if isinstance(failure := mesh.mailbox.failure, ThinwireError):
            raise failure
    mesh.close()
