"""A node that trains nothing: it forwards, and sums where the plan says so."""

import json

from thinwire.compress.warm import warm_up
from thinwire.errors import InputError, ThinwireError
from thinwire.net.environment import Rendezvous, find_rendezvous
from thinwire.net.message import Kind, Message
from thinwire.net.rendezvous import invited, meet
from thinwire.rounds.merge import Merger
from thinwire.rounds.start import Joining, closing_on_error
from thinwire.rounds.transfers import merge_program

_PATIENCE = 1e6


def stand_by(timeout: float, insecure: bool) -> None:
    """Serve if the run asks for this node, however late. It need not."""
    rendezvous = find_rendezvous(_PATIENCE, insecure, relay=True)
    if invited(rendezvous):
        serve(timeout, insecure, rendezvous)


def serve(
    timeout: float = 60.0, insecure: bool = False, rendezvous: Rendezvous | None = None
) -> None:
    """Take part in one run, as the node that THINWIRE_NODE names, until its workers leave."""
    rendezvous = rendezvous or find_rendezvous(timeout, insecure, relay=True)
    if not rendezvous.name:
        raise InputError("set THINWIRE_NODE to this relay's or server's name in the topology")
    warm_up()
    mesh, _ = meet(rendezvous, (), timeout, float("inf"), insecure)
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
