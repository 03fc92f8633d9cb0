"""A rank's place in a run, whatever it sends: joining, reporting, saving and leaving."""

import logging
import math
import secrets
import sys
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from multiprocessing.util import Finalize
from typing import Any

import numpy as np
import torch
from torch import nn

from thinwire.compress.compressor import Compressor, Controller
from thinwire.compress.residual import deviations, entropy
from thinwire.errors import InputError, ThinwireError
from thinwire.hooks.modules import tensors_of
from thinwire.net.collective import Group
from thinwire.net.environment import Rendezvous
from thinwire.rounds import signals
from thinwire.rounds.broadcast import broadcast
from thinwire.rounds.config import Config
from thinwire.rounds.exchange import Exchange
from thinwire.rounds.metrics import Metrics, write_timeline
from thinwire.rounds.notes import NOTHING, Note, Notes
from thinwire.rounds.round import Listener, Rounds
from thinwire.rounds.start import as_failure, closing_on_error
from thinwire.sync import state as saved
from thinwire.sync.buffers import Buffers
from thinwire.sync.joining import Cargo, first_config, start_run
from thinwire.sync.options import Options
from thinwire.sync.steering import Steering
from thinwire.sync.untrained import Untrained

log = logging.getLogger("thinwire")

owners: dict[int, Member] = {}
"""For each parameter's id, who is keeping it in step."""


class Member:
    """Made by all ranks together, after which their models are equal."""

    def __init__(
        self,
        model: nn.Module,
        cargo: Cargo,
        listener: Listener,
        options: Options,
        rendezvous: Rendezvous,
    ) -> None:
        self.model, self.options, self.undo = model, options, ExitStack()
        self._lock = threading.RLock()  # Another thread may touch a weight, as autograd's do.
        self.finished = False
        _take_over(cargo.trained)
        everything = self.tensors() | dict(cargo.trained)
        start = start_run(everything, cargo, options, rendezvous)
        with closing_on_error(start.mesh):
            exchange, config = Exchange(start), first_config(start, cargo, options)
            self.group = Group(start.mesh, rendezvous.workers, channel=1)
            self.run: str = self.group.gather(secrets.token_hex(4))[0]
            broadcast(self.group, list(everything.values()))
            replica = cargo.replica(self.group, start.shares[self.group.node])
            self.rounds = Rounds(
                replica, exchange, config, Metrics(options.timeline is not None), listener
            )
            self.steering = Steering(self.rounds, options, cargo.ceilings[start.routes.pattern])
            self.buffers = Buffers(model)
            self._untrained = Untrained(
                {n: t for n, t in everything.items() if n not in cargo.trained}
            )
        self.own(cargo.trained)
        # Unlike `atexit`, this also runs when a `multiprocessing` child ends.
        self.undo.callback(Finalize(None, self._leave, exitpriority=0).cancel)
        log.info(
            "rank %d: joined run %s of %d ranks, sending %s of %d weights by %s at ratio %g: %s",
            *(self.group.node, self.run, self.group.size, cargo.holds, config.sizes.sum()),
            *(config.pattern, config.ratio, config.reason),
        )

    def own(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for tensor in tensors.values():
            owners[id(tensor)] = self
            self.undo.callback(lambda held: owners.pop(id(held), None), tensor)  # Keeps the id.

    def tensors(self) -> dict[str, torch.Tensor]:
        """The model's that must agree at the start and the end, and are no other member's."""
        return {n: t for n, t in tensors_of(self.model).items() if owners.get(id(t), self) is self}

    def guarded[T](self, work: Callable[..., T], *args: Any) -> T:
        """For all work on rounds and weights. Signals wait, and our errors end the run for all."""
        return signals.held(self._failing_together, work, args)

    def _failing_together[T](self, work: Callable[..., T], args: Sequence[Any]) -> T:
        with self._lock:
            try:
                return work(*args)
            except ThinwireError as error:
                raise self.rounds.fail(error) from None

    def buffer_note(self, budget: float) -> tuple[Note, float]:
        """The leader's changed buffers, and what they leave of a round's budget."""
        config = self.rounds.config
        self.buffers.look()
        if self.group.node != config.leader:
            return NOTHING, budget
        sent, cost = self.buffers.offer(math.inf if config.lossless else budget, config.round_ratio)
        if sent is None:
            return NOTHING, budget - cost
        self.rounds.metrics.encoded_bytes += sum(map(len, sent.values()))
        return Note(buffers=sent), budget - cost

    def hear(self, config: Config, notes: Notes) -> None:
        self.steering.hear(config, notes)
        if self.group.node != config.leader and (sent := notes.get(config.leader, NOTHING).buffers):
            self.buffers.take(sent)

    def layers(self, thresholds: np.ndarray) -> dict[str, dict[str, float]]:
        """What the last round saw in each tensor."""
        rounds = self.rounds
        sigma, (counts, sizes) = deviations(rounds.replica.residual)[1], rounds.usage
        density = counts / np.maximum(rounds.config.sizes[: len(counts)], 1)
        thresholds = np.pad(thresholds, (0, len(sigma) - len(thresholds))) * (
            not rounds.config.lossless
        )
        rows = zip(
            rounds.replica.names, sigma, entropy(sigma), thresholds, density, sizes, strict=False
        )
        keys = "sigma", "entropy", "threshold", "density", "bytes"
        return {name: dict(zip(keys, map(float, row), strict=True)) for name, *row in rows}

    def stats(self, layers: Callable[[], object] | None) -> dict[str, Any]:
        metrics, config = self.rounds.metrics, self.rounds.config
        sent, received = self.rounds.mesh.traffic()
        stats = metrics.summary() | {"bytes_sent": sent, "bytes_received": received}
        stats |= {"target_ratio": config.ratio, "reason": config.reason, "pattern": config.pattern}
        return stats | ({"layers": layers(), "schedule": metrics.overlaps()} if layers else {})

    def state_dict(
        self,
        holds: str,
        names: Callable[[], list[str]],
        compressors: Sequence[Compressor],
        copy: bool,
    ) -> saved.State:
        """With no round pending."""
        rounds, rank = self.rounds, self.group.node
        state = saved.empty(rank, self.group.size, rounds.config.shares[rank], rounds.metrics.steps)
        state |= {"holds": holds, "buffers": self.buffers.state_dict()}
        state["controllers"] = [saved.controller_state(c.controller) for c in compressors]
        if not self.finished or rounds.failure:
            state |= signals.held(saved.capture, rounds, names(), copy)
        return state

    def checked(
        self, state: saved.States, holds: str
    ) -> tuple[Mapping[str, Any], list[Mapping[str, Any]]]:
        """`sort_out`, for states that fit this run."""
        first, adopted = saved.sort_out(state, self.group.node)
        if self.finished:
            raise ThinwireError("this Sync has finished: attach again, and load into the new one")
        tensors = {
            name: torch.empty(_real_shape(t), device="meta") for name, t in self.tensors().items()
        }
        for each in adopted or [first]:
            saved.check_fits(each, tensors)
            if each["holds"] != holds and each["tensors"]:
                raise InputError("a state of attach() cannot go to register(), nor the reverse")
        return first, adopted

    def restore(
        self,
        first: Mapping[str, Any],
        adopted: Sequence[Mapping[str, Any]],
        names: Sequence[str],
        compressors: Sequence[Compressor],
        loaded: Collection[int] = (),
    ) -> None:
        saved.restore(self.rounds, names, first, adopted, loaded)
        self.rounds.metrics.steps, self.rounds.check_at = first["steps"], 0
        self.buffers.load_state_dict(first.get("buffers", {}))
        for compressor, values in zip(compressors, first["controllers"], strict=False):
            compressor.controller = Controller(**values)

    def agree_on_the_rest(
        self, trained: Collection[int], source: int, loaded: bool = False
    ) -> None:
        """On all but the tensors whose ids are `trained`. It ends when all ranks have got here."""
        rest = {name: t for name, t in self.tensors().items() if id(t) not in trained}
        shares = np.array(self.rounds.config.shares[: self.group.size])
        self._untrained.agree(self.group, self.model, rest, shares, source, loaded)
        timeline = self.options.timeline
        ranks = self.group.gather_bytes(b"" if timeline is None else self.rounds.metrics.timeline())
        if timeline is not None and self.group.node == 0:
            self.undo.callback(write_timeline, timeline, ranks)

    def abandon(self, error: BaseException) -> None:
        """End the run for all, recover, and release everything."""
        if not self.finished:
            try:
                self.guarded(self.rounds.fail, as_failure(self.rounds.mesh, error))
            finally:
                self.close(0)

    def close(self, rounds: int | None) -> None:
        """Leave: having finished, or else after so many rounds."""
        self.finished = True
        how = self.rounds.failure or ("finished" if rounds is None else "left without finish()")
        log.info("rank %d: after %d steps, %s", self.group.node, self.rounds.metrics.steps, how)
        try:
            self.rounds.mesh.close(rounds)
        finally:
            self.undo.close()

    def _leave(self) -> None:
        """The process is ending without `finish`. Nothing here may wait for long."""
        rounds = self.rounds
        if (error := getattr(sys, "last_value", None)) is not None:
            rounds.mesh.abort(as_failure(rounds.mesh, error))
        # Once the last round has reached this rank, it has passed on all that it had to.
        mailbox, deadline = rounds.mesh.mailbox, time.monotonic() + self.options.timeout
        awaited = rounds.awaited() if rounds.exchange.forwards else []
        while not mailbox.has(awaited) and not mailbox.failure and time.monotonic() < deadline:
            time.sleep(0.01)
        self.close(rounds.last.number + 1)


def _take_over(trained: Mapping[str, torch.Tensor]) -> None:
    for owner in {owners[id(tensor)] for tensor in trained.values() if id(tensor) in owners}:
        if owner.rounds.failure:  # Its hooks stayed, so that no loop would train on alone.
            owner.close(0)
    if taken := [name for name, tensor in trained.items() if id(tensor) in owners]:
        raise InputError(f"{taken[0]} is attached already: call finish() on its Sync first")


def _real_shape(tensor: torch.Tensor) -> tuple[int, ...]:
    return (*tensor.shape, 2) if tensor.is_complex() else tuple(tensor.shape)
