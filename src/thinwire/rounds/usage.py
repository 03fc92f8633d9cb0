"""Lets a rank ask whether a tensor that got no gradient from its own pass got one elsewhere.

Under DDP every rank then steps that tensor, which moves it by its momentum and its decay. Network
threads answer, so it costs nothing in a step in which no rank asks.
"""

import json
import time
from collections.abc import Collection

from thinwire.errors import PeerLost, ThinwireError
from thinwire.net.mesh import Mesh
from thinwire.net.message import Key, Kind, Message
from thinwire.rounds import signals

_CHANNEL = 14  # Of the answers. No `Group` has it.


class Usage:
    """One rank's side."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._known: tuple[int, Collection[int] | None] = -1, None
        self._asked: list[Message] = []
        mesh.handlers[Kind.USAGE] = self._on_question

    def publish(self, number: int, unused: Collection[int] | None = None) -> None:
        """These tensors, or else all, have no gradient here in the step of round `number`."""
        if number > self._known[0]:
            self._known = number, unused
        if self._asked:
            self._mesh.call(self._answer)

    def used_elsewhere(self, number: int, tensors: Collection[int]) -> set[int]:
        """Waits until every other rank has reached this step."""
        mesh, began = self._mesh, time.monotonic()
        others = [rank for rank in range(mesh.workers) if rank != mesh.node]
        for rank in others:
            mesh.send(rank, Key(Kind.USAGE, mesh.node, number), json.dumps(list(tensors)).encode())
        keys = [Key(Kind.CONTROL, rank, number, _CHANNEL) for rank in others]
        try:
            while (answers := mesh.mailbox.poll(keys, began, signals.PULSE)) is None:
                signals.deliver()
        except ThinwireError as error:
            if mesh.mailbox.failure or isinstance(error, PeerLost):
                return set()  # The round will raise it, once this step is taken as on the others.
            raise
        mesh.mailbox.discard(keys)
        return {t for answer in answers for t in json.loads(bytes(answer.payload))}

    def _on_question(self, message: Message) -> None:
        self._asked.append(message)
        self._answer()

    def _answer(self) -> None:
        number, unused = self._known
        for question in [each for each in self._asked if each.key.round <= number]:
            self._asked.remove(question)
            tensors = json.loads(bytes(question.payload))
            used = [] if unused is None else [t for t in tensors if t not in unused]
            key = Key(Kind.CONTROL, self._mesh.node, question.key.round, _CHANNEL)
            self._mesh.send(question.key.origin, key, json.dumps(used).encode())
