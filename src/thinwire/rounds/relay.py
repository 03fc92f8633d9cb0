"""A node that trains nothing: it forwards, and sums where the plan says so."""

import json
import secrets
from collections.abc import Iterator, Sequence

import numpy as np

from thinwire.compress import feedback, wire
from thinwire.compress.budget import budget_bytes
from thinwire.compress.compressor import Compressor
from thinwire.compress.entries import Blocks
from thinwire.compress.residual import HostResidual
from thinwire.compress.rules import EntropyRule
from thinwire.compress.warm import warm_up
from thinwire.errors import InputError, ThinwireError
from thinwire.net.environment import Rendezvous, find_rendezvous
from thinwire.net.mesh import Mesh
from thinwire.net.message import Key, Kind, Message
from thinwire.net.rendezvous import invited, meet
from thinwire.rounds.merge import Merger
from thinwire.rounds.start import Joining, closing_on_error
from thinwire.rounds.transfers import Chunk, Transfer, merge_plan

_PATIENCE = 1e6
_SAVED_RATIO = 32 / 5  # Five bits a weight keep 99.8% of a normal residual's energy.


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
            epoch, sizes, chunks = json.loads(bytes(message.payload))
            merger.learn(epoch, merge_plan(sizes, [tuple(chunk) for chunk in chunks]))

        def tell(message: Message) -> None:
            for slot, chunk in enumerate(json.loads(bytes(message.payload))):
                payload = wire.EMPTY
                if (held := merger.residuals.get(tuple(chunk))) is not None:
                    budget = budget_bytes(len(held.residual.values), _SAVED_RATIO)
                    payload = feedback.peek(
                        held.residual, Compressor(EntropyRule()), budget
                    ).message
                mesh.send(
                    message.key.origin,
                    Key(Kind.RESIDUAL, mesh.node, message.key.round, slot),
                    payload,
                )

        mesh.handlers[Kind.PROGRAM], mesh.handlers[Kind.RESIDUAL] = learn, tell
        joining.everyone.gather()
        mesh.mailbox.wait_until(mesh.all_workers_left)
        if isinstance(failure := mesh.mailbox.failure, ThinwireError):
            raise failure
    mesh.close()


def fetch_residuals(
    mesh: Mesh, server: int, transfers: Sequence[Transfer]
) -> Iterator[tuple[Chunk, np.ndarray]]:
    """A copy of what a server has yet to pass on. It keeps no checkpoints, so a worker saves it."""
    ticket = secrets.randbits(32)
    request = json.dumps([transfer.chunk for transfer in transfers]).encode()
    mesh.send(server, Key(Kind.RESIDUAL, mesh.node, ticket), request)
    for slot, transfer in enumerate(transfers):
        (reply,) = mesh.mailbox.take([Key(Kind.RESIDUAL, server, ticket, slot)])
        if transfer.chunk is not None and len(reply.payload) > len(wire.EMPTY):
            residual = HostResidual(transfer.blocks.hi - transfer.blocks.lo)
            residual.add(wire.decode(reply.payload, Blocks.whole(residual.sizes)))
            yield transfer.chunk, residual.values
