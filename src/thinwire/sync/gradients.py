"""The `Sync` behind `register`: a round for each backward pass, on the gradients."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from thinwire.compress.compressor import Compressor
from thinwire.compress.part import Part
from thinwire.compress.quantise import Quantised
from thinwire.control.buckets import MOST_LANES, Lane, backward_groups, lanes_of, rebalance
from thinwire.control.ceilings import GRADIENT_CEILINGS
from thinwire.errors import InputError, ThinwireError
from thinwire.hooks.modules import keep_buffers_local
from thinwire.net.environment import Rendezvous
from thinwire.rounds.broadcast import checksum
from thinwire.rounds.notes import Note, Notes, said
from thinwire.rounds.round import CHECK_EVERY
from thinwire.sync import state as saved
from thinwire.sync.joined import Joined
from thinwire.sync.options import Options
from thinwire.weights.backends.passes import LARGEST
from thinwire.weights.replica import Replica

_Bucket = tuple[torch.Tensor, list[int], list[torch.Tensor], Future[torch.Tensor]]


class GradientSync(Joined):
    """Gradients go into e. With α = 0, the replica's tensors are x: the mean that comes back."""

    _holds = "gradients"

    def __init__(
        self,
        model: nn.Module,
        ddp: DistributedDataParallel,
        options: Options,
        rendezvous: Rendezvous,
    ) -> None:
        trained = {
            name: parameter
            for name, parameter in model.named_parameters()
            if parameter.requires_grad and name not in ddp.parameters_to_ignore
        }
        if complex_ones := [name for name, p in trained.items() if p.is_complex()]:
            raise InputError(f"{complex_ones[0]} is complex: use attach(), which can carry it")
        super().__init__(model, trained, options, rendezvous, GRADIENT_CEILINGS)
        keep_buffers_local(ddp, self._undo)
        self._number = {id(parameter): t for t, parameter in enumerate(trained.values())}
        self._layouts = [torch.empty_like(p, device="meta") for p in trained.values()]
        self._rounds.checked = lambda: list(trained.values())
        self._rounds.on_landed = self._on_landed
        size = 4 * self._replica.size / self._agenda.round_ratio
        self._agenda.reorder(backward_groups(self._replica.sizes, size if options.schedule else 0))
        self._lane_compressors = [
            Compressor(options.chosen_rule, self.rank) for _ in range(MOST_LANES)
        ]
        self._rounds.compressor.thresholds = np.zeros(len(trained))
        self._budgets = np.zeros(0)
        self._buckets: list[_Bucket] = []
        self._lanes: list[Lane] = []
        self._next_lane = self._steps_here = 0
        self._norms: dict[int, torch.Tensor] = {}  # For each gradient that has come.
        self._overflowed = False

    def _make_replica(self, share: float) -> Replica:
        zeros = {
            name: torch.zeros(p.shape, dtype=torch.float32, device=p.device)
            for name, p in self._trained.items()
        }
        return Replica(zeros, alpha=0.0)

    def reduce(self, bucket: dist.GradBucket) -> Future[torch.Tensor]:
        """Take a bucket's gradients, and send each lane that they complete."""
        buffer = bucket.buffer()
        future: Future[torch.Tensor] = Future(devices=None if buffer.is_cpu else [buffer.device])
        with self._rounds.failing_together(), torch.no_grad():
            since = self._metrics.now()
            if bucket.index() == 0:
                self._begin()
            tensors, views = self._gradients(bucket)
            self._buckets.append((buffer, tensors, views, future))
            residuals = [self._replica.e[t] for t in tensors]
            e = residuals[0]
            if buffer.is_sparse or (buffer.dtype, buffer.device) != (e.dtype, e.device):
                views = [view.to_dense().to(e) for view in views]
            torch._foreach_add_(residuals, views)
            self._norms.update(zip(tensors, torch._foreach_norm(views), strict=True))
            while self._next_lane < len(self._lanes) and (
                bucket.is_last() or self._lanes[self._next_lane].tensors <= self._norms.keys()
            ):
                self._send_lane()
            self._metrics.spent("encode", since)
            if bucket.is_last():
                self._deliver()
        return future

    def _gradients(self, bucket: dist.GradBucket) -> tuple[list[int], list[torch.Tensor]]:
        """The tensors' numbers, and views in logical order: a bucket keeps each one's layout."""
        buffer, tensors = bucket.buffer(), [self._number[id(p)] for p in bucket.parameters()]
        if buffer.is_sparse:
            return tensors, [buffer]
        at, views = int(buffer.storage_offset()), []
        for t in tensors:
            views.append(buffer.as_strided(self._layouts[t].shape, self._layouts[t].stride(), at))
            at += views[-1].numel()
        return tensors, views

    def _begin(self) -> None:
        if self._rounds.flight is not None:
            raise ThinwireError(f"a backward pass broke off on rank {self.rank}, in mid-round")
        self._metrics.step_ended()
        self._pacer.step_ended(self._steps_here, self._metrics)
        self._lanes = lanes_of(self._rounds.begin().program, self._agenda.lossless)
        if not self._agenda.lossless:
            self._lanes = [*self._lanes[: MOST_LANES - 1], *_joined(self._lanes[MOST_LANES - 1 :])]
            if len(self._budgets) != len(self._lanes):
                sizes = [self._replica.sizes[list(lane.tensors)].sum() + 1 for lane in self._lanes]
                self._budgets = np.array(sizes) / sum(sizes)
        self._buckets, self._norms, self._next_lane, self._overflowed = [], {}, 0, False

    def _send_lane(self) -> None:
        rounds, number = self._rounds, self._next_lane
        lane, self._next_lane = self._lanes[number], number + 1
        tensors = sorted(lane.tensors & self._norms.keys())
        norms = torch.stack([self._norms[t] for t in tensors]).tolist() if tensors else []
        self._overflowed |= not all(value < LARGEST for value in norms)
        note: Note = {"overflow": True} if self._overflowed else {}
        if number == 0:
            note |= self._pacer.note(rounds.usage[1], (), late=False)
            if rounds.count % CHECK_EVERY == 0:
                note["checksum"] = checksum(rounds.checked())
        quantised = None
        if not self._agenda.lossless and not self._overflowed:
            # DDP drops the result for a weight that no rank used, so its residual must wait.
            used = [t for t, value in zip(tensors, norms, strict=True) if value]
            quantised = self._compress(number, used)
        rounds.emit(lane.end, quantised, self._overflowed, note)

    def _compress(self, lane: int, tensors: list[int]) -> Quantised:
        replica, compressor = self._replica, self._lane_compressors[lane]
        part = Part(replica.passes.residual, tensors)
        budget = 4 * replica.size / self._agenda.round_ratio * self._budgets[lane]
        quantised = compressor.compress(part, self._agenda.program.blocks, budget)
        # The thresholds of all lanes are gathered where `stats` looks for them.
        self._rounds.compressor.thresholds[tensors] = compressor.thresholds[tensors]
        return quantised

    def _deliver(self) -> None:
        metrics, replica, flight = self._metrics, self._replica, self._rounds.flight
        assert flight is not None
        self._rounds.land()
        metrics.steps += 1
        self._steps_here += 1
        metrics.dense_bytes += 4 * replica.size
        metrics.encoded_bytes += sum(map(len, flight.sent))
        if not self._agenda.lossless and len(self._budgets) == len(self._lanes):
            controllers = [c.controller for c in self._lane_compressors[: len(self._lanes)]]
            self._budgets = rebalance(self._budgets, controllers)
        for result, tensors, views, future in self._buckets:
            means = [
                replica.x[t] + torch.inf if self._overflowed else replica.x[t] for t in tensors
            ]
            if result.is_sparse:
                result = means[0].to(result).to_sparse(result.sparse_dim())
            else:
                torch._foreach_copy_(views, means)
            future.set_result(result)
        self._buckets = []
        torch._foreach_zero_(replica.x)
        if self._overflowed:  # The loss scale is about to change, and residuals have the old one.
            torch._foreach_zero_(replica.e)
            self._rounds.exchange.merger.leftovers.clear()

    def _on_landed(self, notes: Notes) -> None:
        self._pacer.heed(notes)
        self._overflowed = bool(said(notes, "overflow"))

    def _compressors(self) -> Sequence[Compressor]:
        return self._lane_compressors

    def state_dict(self) -> saved.State:
        return super().state_dict() | {"budgets": self._budgets.tolist()}

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        super().load_state_dict(state)
        self._budgets = np.array(saved.sort_out(state, self.rank)[0].get("budgets", []))

    def skip(self) -> None:
        """A round belongs to a backward pass, which DDP has all ranks make."""

    def finish(self) -> None:
        """Residual gradients have no optimizer step left to take them, and are dropped."""
        if not self.finished:
            with self._rounds.failing_together():
                self._agree_on_the_rest(source=0)
            self._close(None)


def _joined(lanes: Sequence[Lane]) -> list[Lane]:
    """The lanes as one, if there are any."""
    tensors = frozenset(t for lane in lanes for t in lane.tensors)
    return [Lane(lane.end, tensors) for lane in lanes[-1:]]
