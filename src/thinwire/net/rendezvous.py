"""Nodes meet in the store, check one another's keys, and find out which pairs can talk."""

import time
from collections.abc import Sequence
from contextlib import suppress

from thinwire.errors import InputError, PeerLost, ThinwireError
from thinwire.net.addresses import is_loopback
from thinwire.net.environment import ARRIVAL, Rendezvous
from thinwire.net.linkstate import LinkState
from thinwire.net.mesh import Mesh
from thinwire.net.store import RunStore, relays_wanted
from thinwire.net.transport import Endpoint
from thinwire.net.trust import require_key

_DIAL_SECONDS = (3.0, 7.0)  # The second try is made only if the first leaves the nodes split.


def meet(
    rendezvous: Rendezvous,
    relays: Sequence[str],
    timeout: float,
    stall_timeout: float,
    insecure: bool,
) -> tuple[Mesh, list[str]]:
    """A connected mesh, and each node's THINWIRE_NODE. Rank 0's `relays` are waited for too."""
    try:
        store = RunStore(rendezvous, relays, ARRIVAL * timeout)
        local = len({info["machine"] for info in store.infos}) == 1
        try:
            _check(store)
            if not local:
                require_key(rendezvous.key, insecure)
        except ThinwireError:
            # Rank 0 may serve the store, so it stays until all have read what it has.
            with suppress(ThinwireError, RuntimeError):
                store.gather("refused", None, seconds=2.0)
            raise
        host = "127.0.0.1" if local else rendezvous.host
        transport = rendezvous.listen(
            Endpoint(store.node, store.run, rendezvous.key, host, local, timeout, len(store.labels))
        )
        try:
            for peer, address in enumerate(store.gather("address", transport.address)):
                if peer != store.node:
                    transport.dial(peer, rendezvous.master * address.startswith(":") + address)
        except BaseException:
            transport.close()
            raise
        mesh = Mesh(store.node, store.labels, store.workers, transport, timeout, stall_timeout)
        mesh.on_loopback = local
        try:
            _connect(
                mesh, store, "" if local or not is_loopback(rendezvous.master) else _LOOPBACK_HINT
            )
        except BaseException:
            mesh.abort(PeerLost(mesh.node, f"{store.labels[mesh.node]} could not start"))
            mesh.close(0)
            raise
    except RuntimeError as error:  # How the store fails.
        cause = str(error).splitlines()[0]
        raise PeerLost(0, f"rank 0's machine stopped answering at the start: {cause}") from None
    return mesh, [info["name"] for info in store.infos]


def invited(rendezvous: Rendezvous) -> bool:
    """Wait for rank 0, and say whether its topology has this relay."""
    try:
        return rendezvous.name in relays_wanted(rendezvous)
    except RuntimeError:  # The store has gone, with a run that never attached.
        return False


_LOOPBACK_HINT = " MASTER_ADDR is a loopback address here: set it to this machine's own IP address."


def _check(store: RunStore) -> None:
    first = store.infos[0]
    for who, info in zip(store.labels, store.infos, strict=True):
        if info["protocol"] != first["protocol"]:
            raise InputError(f"{who} runs another version of thinwire than rank 0")
        if info["key"] != first["key"]:
            if info["key"] and first["key"]:
                raise InputError(f"{who} has the wrong key: its THINWIRE_KEY is not rank 0's")
            has, lacks = (who, "rank 0") if info["key"] else ("rank 0", who)
            raise InputError(f"{lacks} has no key, but {has} does: set the same THINWIRE_KEY")


def _await_peers(mesh: Mesh, seconds: float) -> list[int]:
    """Those not heard. The wait goes on while more answer, as a large run has many handshakes."""
    links = mesh.links
    unheard, deadline = list(links), time.monotonic() + seconds
    while unheard and time.monotonic() < deadline:
        time.sleep(0.005)
        if (rest := [peer for peer in unheard if not links[peer].bytes_received]) != unheard:
            unheard, deadline = rest, time.monotonic() + seconds
    return unheard


def _connect(mesh: Mesh, store: RunStore, hint: str) -> None:
    nodes = len(store.labels)
    for attempt, seconds in enumerate(_DIAL_SECONDS):
        mine = _await_peers(mesh, seconds)
        unheard = [set(row) for row in store.gather(f"unheard {attempt}", mine)]
        neighbours = [
            {b for b in range(nodes) if b != a and b not in unheard[a] and a not in unheard[b]}
            for a in range(nodes)
        ]
        state = LinkState(0, neighbours)
        state.exclude(())
        if not state.gone:
            return mesh.connect(neighbours)
    with suppress(ThinwireError, RuntimeError):
        store.gather("refused", None, seconds=2.0)
    near = ", ".join(who for node, who in enumerate(store.labels) if node not in state.gone)
    far = ", ".join(store.labels[node] for node in sorted(state.gone))
    raise ThinwireError(
        f"{near} cannot talk to {far}. One side must accept connections: set THINWIRE_PORT and "
        f"open it in the firewall, and behind a port forward set THINWIRE_ADDRESS too.{hint}"
    )
