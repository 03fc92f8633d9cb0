"""Nodes meet in the store, check one another's keys, and find out which pairs can talk.

The store is neither private nor authenticated, so it carries only addresses and digests.
"""

import hashlib
import json
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from thinwire.errors import InputError, PeerLost, ThinwireError
from thinwire.net.environment import ARRIVAL, Rendezvous
from thinwire.net.linkstate import LinkState
from thinwire.net.mesh import Mesh
from thinwire.net.transport import Endpoint
from thinwire.net.trust import derive, require_key
from thinwire.net.zeromq import is_loopback

PROTOCOL = 2
_DIAL_SECONDS = (3.0, 7.0)  # The second try is made only if the first leaves the nodes split.

Card = dict[str, Any]


def meet(
    rendezvous: Rendezvous,
    relays: Sequence[str],
    timeout: float,
    stall_timeout: float,
    insecure: bool,
) -> tuple[Mesh, list[str]]:
    """A connected mesh, and each node's THINWIRE_NODE. Rank 0's `relays` are waited for too."""
    try:
        board = _Board(rendezvous, relays, ARRIVAL * timeout)
        local = len({card["machine"] for card in board.cards}) == 1
        try:
            _check(board)
            if not local:
                require_key(rendezvous.key, insecure)
        except ThinwireError:
            # Rank 0 may serve the store, so it stays until all have read what it has.
            with suppress(ThinwireError, RuntimeError):
                board.gather("refused", None, seconds=2.0)
            raise
        host = "127.0.0.1" if local else rendezvous.host
        transport = rendezvous.listen(
            Endpoint(board.node, board.run, rendezvous.key, host, local, timeout)
        )
        try:
            for peer, address in enumerate(board.gather("address", transport.address)):
                if peer != board.node:
                    transport.dial(peer, rendezvous.master * address.startswith(":") + address)
        except BaseException:
            transport.close()
            raise
        mesh = Mesh(board.node, board.labels, board.workers, transport, timeout, stall_timeout)
        mesh.on_loopback = local
        try:
            _connect(
                mesh, board, "" if local or not is_loopback(rendezvous.master) else _LOOPBACK_HINT
            )
        except BaseException:
            mesh.abort(PeerLost(mesh.node, f"{board.labels[mesh.node]} could not start"))
            mesh.close(0)
            raise
    except RuntimeError as error:  # How the store fails.
        cause = str(error).splitlines()[0]
        raise PeerLost(0, f"rank 0's machine stopped answering at the start: {cause}") from None
    return mesh, [card["name"] for card in board.cards]


def invited(rendezvous: Rendezvous) -> bool:
    """Wait for rank 0's card, and say whether its topology has this relay."""
    try:
        return rendezvous.name in json.loads(rendezvous.store.get("card/rank 0"))["relays"]
    except RuntimeError:  # The store has gone, with a run that never attached.
        return False


_LOOPBACK_HINT = " MASTER_ADDR is a loopback address here: set it to this machine's own IP address."


class _Board:
    """The store, once all nodes of this start are known to be at it.

    After a restart it still holds the cards of processes that have died. So each node signs the
    digest of the cards that it sees, until it finds one that all have signed. Its own card is
    new, so that digest is too, and so is every signature under it.
    """

    def __init__(self, rendezvous: Rendezvous, relays: Sequence[str], seconds: float) -> None:
        self._store, self._seconds = rendezvous.store, seconds
        nonce = secrets.token_bytes(16)
        card = {
            "protocol": PROTOCOL,
            "nonce": nonce.hex(),
            "machine": hashlib.sha256(rendezvous.machine.encode()).hexdigest()[:16],
            "key": rendezvous.key and derive(rendezvous.key, b"fingerprint").hex()[:16],
            "name": rendezvous.name,
            "workers": rendezvous.workers,
            "relays": list(relays),
        }
        me = f"relay {rendezvous.name!r}" if rendezvous.rank is None else f"rank {rendezvous.rank}"
        self._store.set(f"card/{me}", json.dumps(card))
        self.labels = ["rank 0"]
        deadline = time.monotonic() + seconds
        while True:
            (first,) = self._read(["card/rank 0"], deadline)
            self.workers = (
                rendezvous.workers or first["workers"]
            )  # Rank 0's card may be an old one.
            self.labels = [f"rank {rank}" for rank in range(self.workers)]
            self.labels += [f"relay {name!r}" for name in first["relays"]]
            if me not in self.labels:
                raise InputError(f"rank 0's topology has no {me}: check THINWIRE_NODE")
            self.node = self.labels.index(me)
            self.cards: list[Card] = self._read([f"card/{who}" for who in self.labels], deadline)
            self.run = hashlib.sha256(json.dumps(self.cards).encode()).digest()[:16]
            try:
                self.gather("signed", None, seconds=0.25)
                return
            except PeerLost:
                if time.monotonic() > deadline:
                    raise

    def gather(self, topic: str, value: Any, seconds: float | None = None) -> list[Any]:
        """Every node's value."""
        keys = [f"{self.run.hex()}/{topic}/{node}" for node in range(len(self.labels))]
        self._store.set(keys[self.node], json.dumps(value))
        return self._read(keys, time.monotonic() + (seconds or self._seconds))

    def _read(self, keys: list[str], deadline: float) -> list[Any]:
        """The value of each node's key."""
        pause = 0.002
        while not self._store.check(keys):
            if time.monotonic() > deadline:
                absent = [node for node, key in enumerate(keys) if not self._store.check([key])]
                if absent:
                    who = ", ".join(self.labels[node] for node in absent)
                    raise PeerLost(absent[0], f"{who} did not join within {self._seconds:g} s")
            time.sleep(pause)
            pause = min(1.5 * pause, 0.1)
        return [json.loads(value) for value in self._store.multi_get(keys)]


def _check(board: _Board) -> None:
    first = board.cards[0]
    for who, card in zip(board.labels, board.cards, strict=True):
        if card["protocol"] != first["protocol"]:
            raise InputError(f"{who} runs another version of thinwire than rank 0")
        if card["key"] != first["key"]:
            if card["key"] and first["key"]:
                raise InputError(f"{who} has the wrong key: its THINWIRE_KEY is not rank 0's")
            has, lacks = (who, "rank 0") if card["key"] else ("rank 0", who)
            raise InputError(f"{lacks} has no key, but {has} does: set the same THINWIRE_KEY")


def _unheard(mesh: Mesh) -> list[int]:
    return [peer for peer, link in mesh.links.items() if not link.bytes_received]


def _connect(mesh: Mesh, board: _Board, hint: str) -> None:
    nodes = len(board.labels)
    for attempt, seconds in enumerate(_DIAL_SECONDS):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and _unheard(mesh):
            time.sleep(0.005)
        unheard = [set(row) for row in board.gather(f"unheard {attempt}", _unheard(mesh))]
        neighbours = [
            {b for b in range(nodes) if b != a and b not in unheard[a] and a not in unheard[b]}
            for a in range(nodes)
        ]
        state = LinkState(0, neighbours)
        state.exclude(())
        if not state.gone:
            return mesh.connect(neighbours)
    with suppress(ThinwireError, RuntimeError):
        board.gather("refused", None, seconds=2.0)
    near = ", ".join(who for node, who in enumerate(board.labels) if node not in state.gone)
    far = ", ".join(board.labels[node] for node in sorted(state.gone))
    raise ThinwireError(
        f"{near} cannot talk to {far}. One side must accept connections: set THINWIRE_PORT and "
        f"open it in the firewall, and behind a port forward set THINWIRE_ADDRESS too.{hint}"
    )
