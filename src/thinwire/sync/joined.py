"""What `attach` and `register` share: joining a run, reporting on it, and leaving it."""

import math
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.util import Finalize
from typing import Any

import numpy as np
import torch
from torch import nn

from thinwire.compress.compressor import Compressor, Controller
from thinwire.control.ceilings import ceiling_at
from thinwire.control.order import Pacer
from thinwire.control.ratio import Throttle
from thinwire.control.routes import Demand, choose_routes
from thinwire.errors import InputError, ThinwireError
from thinwire.net.collective import Group
from thinwire.net.environment import Rendezvous
from thinwire.rounds.broadcast import align, average, checksum, differences
from thinwire.rounds.config import Agenda
from thinwire.rounds.exchange import Exchange
from thinwire.rounds.metrics import Metrics, write_timeline
from thinwire.rounds.round import Rounds
from thinwire.rounds.start import Request, as_failure, closing_on_error, join
from thinwire.route.plan import PATTERNS, Plan
from thinwire.route.topology import Topology
from thinwire.sync import state as saved
from thinwire.sync.base import Sync, tensors_of
from thinwire.sync.options import Options
from thinwire.weights.replica import Replica, storage_of

owners: dict[int, Joined] = {}
"""For each parameter's id, the `Sync` that is keeping it in step."""


class Joined(Sync):
    """A `Sync` with peers. `trained` are the tensors that its rounds carry."""

    _holds = "updates"
    _rounds: Rounds

    def __init__(
        self,
        model: nn.Module,
        trained: Mapping[str, torch.Tensor],
        options: Options,
        rendezvous: Rendezvous,
        ceilings: Mapping[str, float],
    ) -> None:
        super().__init__(model, Metrics(options.timeline is not None))
        assert rendezvous.rank is not None
        self.rank, self.world_size, self._options = rendezvous.rank, rendezvous.workers, options
        self._undo, self._trained = ExitStack(), dict(trained)
        self._spare: dict[str, torch.Tensor] = {}
        for owner in {owners[id(tensor)] for tensor in trained.values() if id(tensor) in owners}:
            if owner._rounds.failure:  # Until now it was kept, so that its state could be saved.
                owner._close(0)
        if taken := [name for name, tensor in trained.items() if id(tensor) in owners]:
            raise InputError(f"{taken[0]} is attached already: call finish() on its Sync first")
        everything = self._everything()
        terms: dict[str, Any] = {"what is sent": self._holds}
        for name, tensor in everything.items():
            terms[name] = f"{tuple(tensor.shape)} {tensor.dtype}" + " trained" * (name in trained)
        dense_bytes = 4 * sum(storage_of(tensor).numel() for tensor in trained.values())
        fixed = None if isinstance(options.ratio, str) else float(options.ratio)
        highest = (fixed or ceiling_at(math.inf, ceilings[p], dense_bytes) for p in PATTERNS)
        ratios = (max(ratio / options.sync_every, 1.0) for ratio in highest)
        options.check_workers(rendezvous.workers)
        demand = Demand(
            dense_bytes, *ratios, options.pattern, options.adaptive, options.network is not None
        )
        start = join(
            rendezvous,
            Request(
                options.terms() | terms,
                float(options.weight),
                options.timeout,
                options.stall_timeout,
                options.insecure,
                options.network,
                demand.probe_bytes,
                partial(choose_routes, demand=demand),
            ),
        )
        exchange = Exchange(start.mesh, start.network, start.routes, start.shares)
        self._mesh, safe = exchange.mesh, ceilings[exchange.routes.pattern]
        ceiling = ceiling_at(0, safe, dense_bytes)
        with closing_on_error(self._mesh):
            reason = "the safe ceiling, until a step is timed" if options.adaptive else "as asked"
            ratio = fixed or ceiling * (options.sync_every if options.fixed_gamma else 1)
            self._agenda = Agenda(exchange.routes, ratio, reason, options.sync_every)
            self.group = Group(self._mesh, self.world_size, channel=1)
            self.run = self.group.gather(self.run)[0]
            align(self.group, list(everything.values()))
            self._replica = self._make_replica(exchange.shares[self.rank])
            compressor = Compressor(options.chosen_rule, self.rank)
            self._rounds = Rounds(self._replica, exchange, self._agenda, compressor, self._metrics)
            self._throttle = None
            if options.adaptive:
                self._throttle = Throttle(self._agenda, self._mesh, options, safe)
            self._pacer = Pacer(self._agenda, self.rank, self.world_size, self._throttle)
        self._at_start = {n: checksum([t]) for n, t in everything.items() if n not in trained}
        self._own(trained)
        # Unlike `atexit`, this also runs when a `multiprocessing` child ends.
        self._undo.callback(Finalize(None, self._leave, exitpriority=0).cancel)

    def _make_replica(self, share: float) -> Replica:
        raise NotImplementedError

    def _own(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for tensor in tensors.values():
            owners[id(tensor)] = self
            self._undo.callback(owners.pop, id(tensor), None)

    def _everything(self) -> dict[str, torch.Tensor]:
        """All that must agree at the start and at the end, and is no other `Sync`'s business."""
        tensors = tensors_of(self.model) | self._trained
        return {name: t for name, t in tensors.items() if owners.get(id(t), self) is self}

    def stats(self, detail: bool = True) -> dict[str, Any]:
        sent, received = self._mesh.traffic()
        stats = self._metrics.summary() | {
            "bytes_sent": sent,
            "bytes_received": received,
            "target_ratio": self._agenda.ratio,
            "reason": self._agenda.reason,
            "pattern": self._agenda.pattern,
        }
        if detail:
            stats |= {"layers": self._rounds.layers(), "schedule": self._metrics.overlaps()}
        return stats

    def routes(self) -> tuple[Topology, Plan]:
        """The network, as it was given or measured, and the plan in force."""
        exchange = self._rounds.exchange
        return exchange.network, getattr(exchange.routes, self._agenda.pattern)

    def _compressors(self) -> Sequence[Compressor]:
        return [self._rounds.compressor]

    def state_dict(self) -> saved.State:
        share = self._rounds.exchange.shares[self.rank]
        state = saved.empty(self.rank, self.world_size, share, self._metrics.steps)
        state["holds"] = self._holds
        state["controllers"] = [saved.controller_state(c.controller) for c in self._compressors()]
        if not self.finished or self._rounds.failure:
            state |= saved.capture(self._rounds)
            for name, e in self._spare.items():
                state["tensors"][name] = {"residual": e, "lead": 0 * e, "edits": 0, "checksum": 0}
        return state

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        first, adopted = saved.sort_out(state, self.rank)
        if self.finished:
            raise ThinwireError("this Sync has finished: attach again, and load into the new one")
        tensors = {name: storage_of(t) for name, t in self._everything().items()}
        for each in adopted:
            saved.check_fits(each, tensors)
            if each["holds"] != self._holds and each["tensors"]:
                raise InputError("a state of attach() cannot go to register(), nor the reverse")
        self._spare = saved.restore(self._rounds, adopted)
        self._metrics.steps = first["steps"]
        for compressor, values in zip(self._compressors(), first["controllers"], strict=False):
            compressor.controller = Controller(**values)

    def _agree_on_the_rest(self, source: int, keep_source: bool = False) -> None:
        """Average what rounds do not carry, where it has changed. Then match the source."""
        group, everything = self._group, self._everything()
        trained = set(map(id, self._trained.values()))
        rest = {name: t for name, t in everything.items() if id(t) not in trained}
        # What some rank has not got is the others' own affair.
        changes = group.gather(sorted(rest.keys() ^ self._at_start.keys()))
        common = set.intersection(*(self._at_start.keys() ^ names for names in changes))
        rest = {name: rest[name] for name in sorted(common)}
        # What was made during the run, such as a pruning mask, may mean nothing as an average.
        inexact = {
            name: t
            for name, t in rest.items()
            if name in self._at_start and (t.is_floating_point() or t.is_complex())
        }
        odd = differences(group, list(inexact.values()), source)
        names = [name for name, ranks in zip(inexact, odd, strict=True) if ranks]
        if names and not keep_source:
            moved = group.gather([checksum([rest[n]]) != self._at_start[n] for n in names])
            shares = np.array(self._rounds.exchange.shares[: self.world_size])
            average(group, [rest[n] for n in names], list(np.array(moved).T * shares))
        align(group, [*rest.values(), *self._trained.values()], source)
        if self._options.timeline is not None:
            ranks = group.gather_bytes(self._metrics.timeline())
            if self.rank == 0:
                self._undo.callback(write_timeline, self._options.timeline, ranks)

    @property
    def _group(self) -> Group:
        assert self.group is not None
        return self.group

    def _close(self, rounds: int | None) -> None:
        self.finished = True
        try:
            self._mesh.close(rounds)
        finally:
            self._undo.close()

    def _abandon(self, error: BaseException) -> None:
        if not self.finished:
            with suppress(ThinwireError), self._rounds.failing_together():
                raise as_failure(self._mesh, error)
            self._mesh.close(0)

    def _leave(self) -> None:
        """The process is ending without `finish`. Nothing here may wait for long."""
        if (error := getattr(sys, "last_value", None)) is not None:
            return self._abandon(error)
        # Once the last round has reached this rank, it has passed on all that it had to.
        mailbox, deadline = self._mesh.mailbox, time.monotonic() + self._options.timeout
        awaited = self._rounds.awaited() if self._rounds.exchange.forwards else []
        while not mailbox.has(awaited) and not mailbox.failure and time.monotonic() < deadline:
            time.sleep(0.01)
        self._close(self._rounds.count)
