"""The method behind `register`: a round for each backward pass, on the gradients."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from thinwire.compress.compressor import Compressor
from thinwire.compress.entries import Blocks
from thinwire.compress.part import Part
from thinwire.compress.quantise import Quantised
from thinwire.control.buckets import MOST_BUCKETS, Bucket, backward_groups, buckets_of, rebalance
from thinwire.control.ceilings import GRADIENT_CEILINGS
from thinwire.errors import InputError, ThinwireError
from thinwire.hooks.modules import keep_buffers_local, unwrap_model
from thinwire.net.environment import Rendezvous
from thinwire.rounds.broadcast import broadcast
from thinwire.rounds.config import Config, Groups
from thinwire.rounds.notes import NOTHING, Note, Notes
from thinwire.rounds.round import Selection
from thinwire.sync import state as saved
from thinwire.sync.joining import Cargo
from thinwire.sync.member import Member
from thinwire.sync.options import Options
from thinwire.weights.backends.passes import LARGEST
from thinwire.weights.pieces import checksum
from thinwire.weights.replica import Replica


@dataclass
class _Pass:
    """A backward pass. DDP has its own buckets, which are `given`, and we send ours."""

    buckets: list[Bucket]
    budget: float
    given: list[tuple[torch.Tensor, list[int], list[torch.Tensor], Future[torch.Tensor]]] = field(
        default_factory=list
    )
    norms: dict[int, torch.Tensor] = field(default_factory=dict)  # Of each gradient that has come.
    sent: int = 0
    overflowed: bool = False


class Gradients:
    """A `Method`, and the listener to its rounds. Gradients go into e, and their mean into x."""

    def __init__(
        self, ddp: DistributedDataParallel, options: Options, rendezvous: Rendezvous
    ) -> None:
        model = unwrap_model(ddp)[0]
        self._trained = trained = {
            name: parameter
            for name, parameter in model.named_parameters()
            if parameter.requires_grad and name not in ddp.parameters_to_ignore
        }
        if complex_ones := [name for name, p in trained.items() if p.is_complex()]:
            raise InputError(f"{complex_ones[0]} is complex: use attach(), which can carry it")

        def groups(config: Config) -> Groups:
            return tuple(
                map(tuple, backward_groups(config.sizes, config.message_bytes * options.schedule))
            )

        cargo = Cargo("gradients", trained, GRADIENT_CEILINGS, self._replica, groups)
        self.member = Member(model, cargo, self, options, rendezvous)
        keep_buffers_local(ddp, self.member.undo)
        self._number = {id(parameter): t for t, parameter in enumerate(trained.values())}
        self._layouts = [torch.empty_like(p, device="meta") for p in trained.values()]
        self._compressors = [
            Compressor(options.chosen_rule, self.member.group.node) for _ in range(MOST_BUCKETS)
        ]
        self._thresholds = np.zeros(len(trained))
        self._shares = np.zeros(0)  # Each bucket's part of the budget.
        self._pass = _Pass([], 0.0)

    def _replica(self, *_: object) -> Replica:
        zeros = {
            name: torch.zeros(
                p.shape, dtype=torch.promote_types(p.dtype, torch.float32), device=p.device
            )
            for name, p in self._trained.items()
        }
        return Replica(zeros, alpha=0.0)

    def reduce(self, bucket: dist.GradBucket) -> Future[torch.Tensor]:
        """Take one of DDP's buckets, and send each of ours that it completes."""
        buffer = bucket.buffer()
        future: Future[torch.Tensor] = Future(devices=None if buffer.is_cpu else [buffer.device])
        with torch.no_grad():
            self.member.guarded(self._reduce, bucket, future)
        return future

    def _reduce(self, bucket: dist.GradBucket, future: Future[torch.Tensor]) -> None:
        rounds, buffer = self.member.rounds, bucket.buffer()
        if bucket.index() == 0:
            self._begin()
        since, now = time.perf_counter(), self._pass
        tensors, views = self._gradients(bucket)
        now.given.append((buffer, tensors, views, future))
        like = rounds.replica.weights[tensors[0]]
        if buffer.is_sparse or (buffer.dtype, buffer.device) != (like.dtype, like.device):
            views = [view.to_dense().to(like) for view in views]
        rounds.replica.deposit(tensors, views)
        now.norms.update(zip(tensors, torch.foreach.norm(views), strict=True))
        rounds.metrics.spent("encode", since)
        while now.sent < len(now.buckets) and (
            bucket.is_last() or now.buckets[now.sent].tensors <= now.norms.keys()
        ):
            self._send(now)
        if bucket.is_last():
            self._deliver(now)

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
        member, rounds = self.member, self.member.rounds
        if rounds.pending is not None:
            raise ThinwireError(
                f"a backward pass broke off on rank {member.group.node}, in mid-round"
            )
        member.steering.pass_ended({})
        config = rounds.config
        note, budget = member.buffer_note(config.message_bytes)
        rounds.open(note | member.steering.note())
        buckets = buckets_of(config.plan, config.lossless)
        if not config.lossless:
            buckets = [*buckets[: MOST_BUCKETS - 1], *_joined(buckets[MOST_BUCKETS - 1 :])]
            if len(self._shares) != len(buckets):
                sizes = [config.sizes[list(bucket.tensors)].sum() + 1 for bucket in buckets]
                self._shares = np.array(sizes) / sum(sizes)
        self._pass = _Pass(buckets, budget)

    def _send(self, now: _Pass) -> None:
        rounds, number = self.member.rounds, now.sent
        tensors = sorted(now.buckets[number].tensors & now.norms.keys())
        norms = torch.stack([now.norms[t] for t in tensors]).tolist() if tensors else []
        now.overflowed |= not all(value < LARGEST for value in norms)
        selection: Selection = not now.overflowed
        if selection and not rounds.config.lossless:
            # DDP drops the result for a weight that no rank used, so its residual must wait.
            used = [t for t, value in zip(tensors, norms, strict=True) if value]
            selection = partial(self._compress, number, used)
        note = Note(overflow=True) if now.overflowed else NOTHING
        rounds.metrics.encoded_bytes += rounds.send(selection, now.buckets[number].end, note)
        now.sent += 1

    def _compress(self, bucket: int, tensors: list[int], blocks: Blocks) -> Quantised:
        compressor, part = (
            self._compressors[bucket],
            Part(self.member.rounds.replica.residual, tensors),
        )
        quantised = compressor.compress(part, blocks, self._pass.budget * self._shares[bucket])
        self._thresholds[tensors] = compressor.thresholds[tensors]
        return quantised

    def _deliver(self, now: _Pass) -> None:
        rounds, replica = self.member.rounds, self.member.rounds.replica
        rounds.apply()
        rounds.metrics.steps += 1
        self.member.steering.steps += 1
        rounds.metrics.dense_bytes += rounds.config.dense_bytes
        if not rounds.config.lossless and len(self._shares) == len(now.buckets):
            self._shares = rebalance(
                self._shares, [c.controller for c in self._compressors[: len(now.buckets)]]
            )
        overflowed = any(note.overflow for note in rounds.last.notes.values())
        for result, tensors, views, future in now.given:
            means = [
                replica.shared(t) + torch.inf if overflowed else replica.shared(t) for t in tensors
            ]
            if result.is_sparse:
                result = means[0].to(result).to_sparse(result.sparse_dim())
            else:
                torch.foreach.copy_(views, means)
            future.set_result(result)
        now.given = []
        replica.clear(residual=overflowed)
        if overflowed:  # The loss scale is about to change, and residuals have the old one.
            rounds.exchange.merger.residuals.clear()

    def checksum(self) -> int:
        return checksum(self._trained.values())

    def heard(self, config: Config, notes: Notes) -> None:
        self.member.hear(config, notes)

    def adopt(self, config: Config, notes: Notes) -> None:
        """DDP's parameters are fixed."""

    @property
    def finished(self) -> bool:
        return self.member.finished

    def skip(self) -> None:
        """A round belongs to a backward pass, which DDP has all ranks make."""

    def shared(self) -> AbstractContextManager[None]:
        return nullcontext()

    def stats(self, detail: bool) -> dict[str, Any]:
        return self.member.stats(partial(self.member.layers, self._thresholds) if detail else None)

    def state_dict(self, copy: bool) -> saved.State:
        state = self.member.state_dict(
            "gradients", lambda: list(self._trained), self._compressors, copy
        )
        for entry in state["tensors"].values():
            del entry["shared"]
        return state | {"budgets": self._shares.tolist()}

    def load_state_dict(self, state: saved.States) -> None:
        first, adopted = self.member.checked(state, "gradients")
        self.member.restore(first, adopted, list(self._trained), self._compressors)
        self._shares = np.array(first.get("budgets", []))

    def abandon(self, error: BaseException) -> None:
        self.member.abandon(error)

    def finish(self) -> None:
        """Residual gradients have no optimizer step left to take them, and are dropped."""
        if not self.finished:
            try:
                self.member.guarded(self._finish)
            except BaseException as error:
                self.abandon(error)
                raise

    def _finish(self) -> None:
        broadcast(self.member.group, list(self._trained.values()))
        self.member.agree_on_the_rest(self._number, source=0)
        self.member.close(None)


def _joined(buckets: Sequence[Bucket]) -> list[Bucket]:
    """The buckets as one, if there are any."""
    tensors = frozenset(t for bucket in buckets for t in bucket.tensors)
    return [Bucket(bucket.end, tensors) for bucket in buckets[-1:]]
