"""The key-value store in which the nodes of one start find one another.

It is neither private nor authenticated, so it carries only addresses and digests.
"""

import hashlib
import json
import secrets
import time
from collections.abc import Sequence
from typing import Any

from thinwire.errors import InputError, PeerLost
from thinwire.net.environment import Rendezvous, check_size
from thinwire.net.trust import derive

PROTOCOL = 2
# Every version must use this key and sign alike, or two could not tell each other that they differ.
_INFO = "card/{}".format

NodeInfo = dict[str, Any]


class RunStore:
    """The store, once all nodes of this start are known to be at it.

    After a restart it still holds the info of processes that have died. So each node signs the
    digest of the infos that it sees, until it finds one that all have signed. Its own info is
    new, so that digest is too, and so is every signature under it.
    """

    def __init__(self, rendezvous: Rendezvous, relays: Sequence[str], seconds: float) -> None:
        self._store, self._seconds = rendezvous.store, seconds
        info = {
            "protocol": PROTOCOL,
            "nonce": secrets.token_urlsafe(16),
            "machine": hashlib.sha256(rendezvous.machine.encode()).hexdigest()[:16],
            "key": rendezvous.key and derive(rendezvous.key, b"fingerprint").hex()[:16],
            "name": rendezvous.name,
            "workers": rendezvous.workers,
            "relays": list(relays),
        }
        me = f"relay {rendezvous.name!r}" if rendezvous.rank is None else f"rank {rendezvous.rank}"
        self._store.set(_INFO(me), json.dumps(info, separators=(",", ":")))
        self.labels = ["rank 0"]
        deadline, patience = time.monotonic() + seconds, 0.25
        while True:
            (first,) = self._read([_INFO("rank 0")], deadline)  # It may be an old one.
            self.workers = rendezvous.workers or first["workers"]
            self.labels = [f"rank {rank}" for rank in range(self.workers)]
            self.labels += [f"relay {name!r}" for name in first["relays"]]
            check_size(len(self.labels))
            if me not in self.labels:
                raise InputError(f"rank 0's topology has no {me}: check THINWIRE_NODE")
            self.node = self.labels.index(me)
            self.infos: list[NodeInfo] = self._read(list(map(_INFO, self.labels)), deadline)
            self.run = hashlib.sha256(json.dumps(self.infos).encode()).digest()[:16]
            try:
                self.gather("signed", None, seconds=patience)
                return
            except PeerLost:
                if time.monotonic() > deadline:
                    raise
                patience = min(2 * patience, 2.0)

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


def relays_wanted(rendezvous: Rendezvous) -> list[str]:
    """Wait for rank 0's info, and name the relays of its topology."""
    return json.loads(rendezvous.store.get(_INFO("rank 0")))["relays"]
