"""The `Sync` behind `attach`: a round for each optimizer step, applied before it is needed."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from thinwire.compress.rules import EntropyRule
from thinwire.control.ceilings import PLAIN_CEILINGS, tuned_ceilings
from thinwire.control.order import is_traced
from thinwire.errors import ThinwireError
from thinwire.hooks import optimizers as stepping
from thinwire.hooks.modules import StateHooks, silence, unwrap_model
from thinwire.hooks.skips import Skips
from thinwire.net.environment import Rendezvous
from thinwire.rounds.broadcast import align
from thinwire.rounds.finish import conclude
from thinwire.rounds.notes import Note, Notes, said
from thinwire.sync import state as saved
from thinwire.sync.joined import Joined, owners
from thinwire.sync.landing import Landing
from thinwire.sync.options import Options
from thinwire.sync.registry import Trainees
from thinwire.weights import corrections
from thinwire.weights.backends.passes import GAIN, KEEP, LEAD, PULL
from thinwire.weights.replica import Replica, storage_of

_OFTEN = 2  # A tensor that was written before this many steps is taken to be under a constraint.


class UpdateSync(Joined):
    """Listens to the optimizers (`stepping.Listener`) and to the modules (`hooks.Keeper`)."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        options: Options,
        rendezvous: Rendezvous,
    ) -> None:
        model, ddp = unwrap_model(model)
        self._trainees = Trainees(model, optimizers, lambda p: id(p) not in owners)
        tuned = all(map(corrections.is_known, optimizers)) and options.chosen_rule == EntropyRule()
        tuned &= options.sync_every == 1
        ceilings = tuned_ceilings(rendezvous.workers) if tuned else PLAIN_CEILINGS
        super().__init__(model, self._trainees.at_start(), options, rendezvous, ceilings)
        self._landing, self._gain = Landing(self._rounds, self._pacer), corrections.Gain()
        self._gate, self._skips = self._landing.gate, Skips(self._skip, self._undo)
        self._state_hooks = StateHooks(self, self._undo)
        self._before: dict[str, torch.Tensor] = {}  # Newly trained tensors, before their step.
        self._loaded: set[int] = set()
        self._restored: Any = None
        self._note: Note = {}
        self._calm = corrections.Calm()
        self._steps_here, self._unchecked, self._showing_shared = 0, False, False
        self._late = self._may_be_late()
        self._rounds.on_landed = self._on_landed
        self._take_on(self._trained)
        for optimizer in optimizers:
            self._skips.watch(optimizer)
        if ddp is not None:
            silence(ddp, self._undo)
        stepping.listen(self)
        self._undo.callback(stepping.stop_listening, self)
        self._undo.callback(self._landing.open)
        if self._options.schedule and not self._late:
            self._pacer.guess_order()
            self._hold_back()

    def _make_replica(self, share: float) -> Replica:
        # Between rounds that are steps apart, a rank must go on from all of its own progress.
        alpha = corrections.view_share(share, self._trainees.optimizers)
        return Replica(self._trained, alpha if self._options.sync_every == 1 else 1.0)

    def _take_on(self, tensors: Mapping[str, Any]) -> None:
        self._gate.extend(tensors.values(), set())
        self._trainees.add(tensors.values())
        self._state_hooks.cover(self.model)

    # Steps.

    def follows(self, optimizer: Optimizer) -> bool:
        return self._trainees.follows(optimizer)

    def before_step(self, optimizer: Optimizer) -> None:
        self._skips.watch(optimizer)
        self._end_pass()
        awake = self._trainees.awakened(optimizer)
        self._before |= {n: p.detach().clone() for n, p in awake.items() if n not in self._before}

    def after_step(self, optimizer: Optimizer) -> None:
        self._skips.stepped()
        with self._landing.working():
            since = self._metrics.now()
            self._replica.accumulate(self._coefficients(optimizer))
            self._calm.observe(self._replica.passes.persistence)
            self._metrics.spent("encode", since)
            step, agenda = self._metrics.steps, self._agenda
            size = 4 * self._replica.size / agenda.round_ratio
            if self._gains(optimizer) and self._gain.is_due(step, size):
                self._note["signs"] = self._gain.sketch(self._trainees.parameters, step)
            self._count_step(moved=True)

    def skip(self) -> None:
        if not self.finished:
            self._skips.asked()

    def _skip(self) -> None:
        self._end_pass()
        with self._landing.working():
            self._count_step(moved=False)

    def _end_pass(self) -> None:
        self._refuse_if_showing("optimizer.step()")
        with self._landing.working():
            if self._rounds.failure:
                raise self._rounds.failure
            self._gate.audit()
            if not self._late:
                self._landing.land()
            self._metrics.step_ended()
            self._pacer.step_ended(self._steps_here, self._metrics)
            self._absorb()
            self._loaded, self._restored = set(), None

    def _absorb(self) -> None:
        since, replica = self._metrics.now(), self._replica
        addresses = [p.data_ptr() for p in self._gate.parameters]
        if addresses != replica.addresses:
            raise self._replaced(replica.names[np.not_equal(addresses, replica.addresses).argmax()])
        wrote = replica.absorb()
        if wrote and self._throttle and replica.sizes[replica.edits > 0].sum() > replica.size / 10:
            plain = PLAIN_CEILINGS[self._agenda.routes.pattern]
            self._throttle.safe = min(self._throttle.safe, plain)
        self._metrics.spent("encode", since)

    def _replaced(self, name: str) -> ThinwireError:
        return ThinwireError(
            f"the storage of {name} was replaced on rank {self.rank}. Move or cast the model "
            "before attach(), and change weights in place, as with p.data.copy_(new)."
        )

    def _gains(self, optimizer: Optimizer) -> bool:
        return corrections.normalises(optimizer) and self._options.sync_every == 1

    def _coefficients(self, optimizer: Optimizer) -> np.ndarray:
        table, seen = self._replica.holding(), self._trainees.seen(optimizer)
        gain = self._gain.value(self._rounds.exchange.shares) if self._gains(optimizer) else 1.0
        ratio, parameters = self._agenda.round_ratio, self._trainees.parameters
        for group, rows in zip(optimizer.param_groups, seen.rows, strict=True):
            lead = corrections.lead(optimizer, group, ratio, self._calm.share, self._late)
            table[rows, GAIN], table[rows, KEEP], table[rows, LEAD] = gain, 0, lead
            if gain != 1 and (decay := corrections.decay_rate(optimizer, group)):
                stepped = [t for t in rows.tolist() if parameters[t].grad is not None]
                table[stepped, PULL] = (gain - 1) * decay
        table[self._replica.edits > 0, LEAD] = 0
        return table

    def _count_step(self, moved: bool) -> None:
        metrics, every = self._metrics, self._options.sync_every
        metrics.steps += 1
        self._steps_here += 1
        if metrics.steps % every == 0:
            self._landing.land()
            note, self._note, self._late = self._note, {}, self._may_be_late()
            note |= self._pacer.note(self._rounds.usage[1], self._gate.unproved, self._late)
            if self._before:
                note["new"] = list(self._before)
            if not moved and every > 1:
                self._replica.accumulate(self._replica.holding())
            ratio = self._agenda.round_ratio if moved or every > 1 else None
            metrics.encoded_bytes += self._rounds.send(ratio, note, self._unchecked, self._late)
            metrics.dense_bytes += 4 * self._replica.size * every * (ratio is not None)
            self._unchecked = False
            if self._before or not (self._options.schedule or self._late):
                self._landing.land()
        if self._options.schedule and not self._late:
            self._hold_back()

    def _may_be_late(self) -> bool:
        """Each rank's own choice. What the user writes must be written over all ranks' updates."""
        called_for = self._throttle is not None and self._throttle.late
        return self._options.late is True or (called_for and not self._replica.edits.any())

    def _hold_back(self) -> None:
        # A constraint that is applied through an alias must still come after the round.
        constrained = np.flatnonzero(self._replica.edits >= _OFTEN).tolist()
        self._landing.hold_back(constrained, is_traced(self._steps_here))

    def _on_landed(self, notes: Notes) -> None:
        if notes:
            self._pacer.heed(notes)
            self._gain.observe(list(said(notes, "signs").values()))
            if names := {name for new in said(notes, "new").values() for name in new}:
                self._grow(sorted(names))

    @torch.inference_mode(False)
    def _grow(self, names: Sequence[str]) -> None:
        """All ranks take on tensors that some rank has begun to train, in a round of their own."""
        self._landing.open()
        replica, named = self._replica, self._trainees.named()
        if absent := [name for name in names if name not in named]:
            raise ThinwireError(f"another rank trains {absent[0]}, which rank {self.rank} lacks")
        new, known = {name: named[name] for name in names}, len(replica.names)
        replica.absorb()
        replica.extend(new, self._before)
        for name in new.keys() & self._spare.keys():
            replica.e[replica.number[name]] += self._spare.pop(name).to(replica.e[0].device)
        align(self._group, replica.x[known:])
        replica.show(range(known, len(replica.names)))
        self._before = {}
        self._trained |= new
        self._own(new)
        self._take_on(new)
        self._agenda.extend(replica.sizes)
        self._metrics.encoded_bytes += self._rounds.send(self._agenda.round_ratio, {})
        self._rounds.land()

    # Saving, loading and evaluating.

    def shared_copy(self, parameter: torch.Tensor) -> torch.Tensor | None:
        self._landing.land()
        if (t := self._trainees.number.get(id(parameter))) is None:
            return None
        copy = torch.empty_like(parameter.data)
        storage_of(copy).copy_(self._replica.x[t])
        return copy

    def before_load(self) -> None:
        self._landing.land()

    def after_load(self, old: torch.Tensor, new: torch.Tensor) -> None:
        if (t := self._trainees.number.get(id(old))) is None:
            return
        if new is not old:
            raise self._replaced(self._replica.names[t])
        replica = self._replica
        replica.reset([t])
        self._loaded.add(t)
        self._unchecked = True
        if len(self._loaded) < len(replica.names):
            return
        self._rounds.exchange.merger.leftovers.clear()
        # The weights that belong to a state which was loaded first must not clear it.
        if self._restored is not None:
            entries = saved.sort_out(self._restored, self.rank)[0]["tensors"]
            rows = [(t, entries[n]) for n, t in replica.number.items() if n in entries]
            if rows and all(saved.fits(replica, t, entry) for t, entry in rows):
                self.load_state_dict(self._restored)

    def stats(self, detail: bool = True) -> dict[str, Any]:
        return super().stats(detail) | {"late": self._late}

    def state_dict(self) -> saved.State:
        self._landing.land()
        if not (self.finished or self._showing_shared or self._rounds.failure):
            with self._landing.working():
                self._absorb()
        return super().state_dict() | {"gain": asdict(self._gain), "calm": asdict(self._calm)}

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        self._refuse_if_showing("sync.load_state_dict()")
        if not self.finished:
            self._landing.land()
            with self._landing.working():
                self._absorb()
        super().load_state_dict(state)
        first = saved.sort_out(state, self.rank)[0]
        self._gain = corrections.Gain(**first["gain"])
        self._calm = corrections.Calm(**first.get("calm", {}))
        self._loaded, self._restored, self._unchecked = set(), state, True

    @contextmanager
    def shared(self) -> Iterator[None]:
        if self.finished or self._showing_shared:
            yield
            return
        self._landing.land()
        self._showing_shared = True
        try:
            with self._replica.showing_shared():
                yield
        finally:
            self._showing_shared = False

    def _refuse_if_showing(self, what: str) -> None:
        if self._showing_shared:
            raise ThinwireError(f"{what} cannot be called inside `with sync.shared()`")

    def finish(self) -> None:
        if self.finished:
            return
        self._refuse_if_showing("finish()")
        with self._landing.working():
            if not self._late:
                self._landing.land()
            replica = self._replica
            kept = replica.passes.edited() | (replica.edits >= _OFTEN)
            kept[list(self._loaded)] = True
            pinned = {t: replica.weights[t].clone() for t in np.flatnonzero(kept).tolist()}
            self._absorb()
            if self._before:  # With `sync_every`, they may not have been announced yet.
                self._landing.land()
                self._rounds.send(None, {"new": list(self._before)})
            lossless = self._throttle.lossless_seconds if self._throttle else math.inf
            ended = conclude(self._rounds, self._group, pinned, self._loaded, lossless)
            self._agree_on_the_rest(*ended)
        self._close(None)
