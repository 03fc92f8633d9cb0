"""The method behind `attach`: a round for each step, applied before it is needed."""

from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
from torch import nn
from torch.optim import Optimizer

from thinwire.compress.rules import EntropyRule
from thinwire.control.ceilings import PLAIN_CEILINGS, tuned_ceilings
from thinwire.control.order import declared_groups
from thinwire.errors import ThinwireError
from thinwire.hooks.modules import StateHooks, before_forward, silence, unwrap_model
from thinwire.net.collective import Group
from thinwire.net.environment import Rendezvous
from thinwire.rounds.broadcast import broadcast
from thinwire.rounds.config import Config
from thinwire.rounds.finish import Origin, Pinned, conclude
from thinwire.rounds.notes import Notes
from thinwire.sync import state as saved
from thinwire.sync.growth import grow
from thinwire.sync.joining import Cargo
from thinwire.sync.member import Member, owners
from thinwire.sync.options import Options
from thinwire.sync.registry import Registry
from thinwire.sync.stepper import Stepper
from thinwire.weights import corrections
from thinwire.weights.replica import Replica

_OFTEN = 2  # A tensor that was written before this many steps is taken to be under a constraint.


class Updates:
    """A `Method`, and the listener to its rounds. `Stepper` has what each step does."""

    def __init__(
        self,
        given: nn.Module,
        optimizers: Sequence[Optimizer],
        options: Options,
        rendezvous: Rendezvous,
    ) -> None:
        model, ddp = unwrap_model(given)
        self._registry = registry = Registry(model, optimizers, lambda p: id(p) not in owners)
        tuned = all(map(corrections.is_known, optimizers)) and options.chosen_rule == EntropyRule()
        ceilings = (
            tuned_ceilings(rendezvous.workers)
            if tuned and options.sync_every == 1
            else PLAIN_CEILINGS
        )
        order = (
            declared_groups
            if options.schedule and options.late is not True
            else lambda config: config.groups
        )
        cargo = Cargo(
            "updates", registry.at_start(), ceilings, partial(self._replica, options), order
        )
        self.member = member = Member(model, cargo, self, options, rendezvous)
        self._stepper = Stepper(member, registry)
        self._access = self._stepper.access
        self._hooks = StateHooks(self._access, member.undo)
        self._hooks.cover(model)
        self._ending: Generator[None] | None = None
        self._layers: object = None  # As they were when `finish` began.
        if ddp is not None:
            silence(ddp, member.undo)
        before_forward(given, self._access.before_forward, member.undo)
        member.undo.callback(self._access.release)
        self._stepper.hold_back()

    def _replica(self, options: Options, group: Group, share: float) -> Replica:
        # Between rounds that are steps apart, a rank must go on from all of its own progress.
        alpha = (
            corrections.view_share(share, self._registry.optimizers)
            if options.sync_every == 1
            else 1.0
        )
        trained, made = self._registry.at_start(), []
        self._registry.add(trained, lambda: made.append(Replica(trained, alpha)))
        if len(set(group.gather(made[0].checksum()))) > 1:  # Some rank has a coarser type.
            made[0].align(range(len(trained)), partial(broadcast, group))
        return made[0]

    def checksum(self) -> int:
        return self.member.rounds.replica.checksum()

    def heard(self, config: Config, notes: Notes) -> None:
        self._stepper.claims.hear(config, notes)
        if notes:
            self.member.hear(config, notes)
            self._stepper.corrections.gain.observe([n.signs for n in notes.values() if n.signs])

    def adopt(self, config: Config, notes: Notes) -> None:
        if len(config.tensors) > len(self._registry.parameters):
            grow(self.member, self._registry, config, notes)
            self._stepper.take_on()
            self._hooks.cover(self.member.model)

    @property
    def finished(self) -> bool:
        return self.member.finished

    def skip(self) -> None:
        if not self.finished:
            self.member.guarded(self._stepper.steps.skip)

    def shared(self) -> AbstractContextManager[None]:
        return nullcontext() if self.finished else self._access.shared()

    def stats(self, detail: bool) -> dict[str, Any]:
        return self.member.stats(self._last_layers if detail else None) | {
            "late": self._stepper.late
        }

    def _last_layers(self) -> object:
        return self._layers or self.member.layers(self._stepper.compressor.thresholds)

    def state_dict(self, copy: bool) -> saved.State:
        stepper, rounds = self._stepper, self.member.rounds
        if not self.finished:
            self._access.before_state(whole=True)
        state = self.member.state_dict(
            "updates", partial(self._registry.names, rounds.replica), [stepper.compressor], copy
        )
        state |= {
            "gain": asdict(stepper.corrections.gain),
            "calm": asdict(stepper.corrections.calm),
        }
        return state | {"claimed": stepper.claims.last_step}

    def load_state_dict(self, state: saved.States) -> None:
        self._stepper.refuse_if_showing("sync.load_state_dict()")
        self.member.guarded(self._restore, *self.member.checked(state, "updates"))

    def _restore(self, first: Any, adopted: Any) -> None:
        stepper, replica = self._stepper, self.member.rounds.replica
        self._access.show_shared()
        loaded = self._access.was_loaded.union(replica.written())
        self.member.restore(
            first, adopted, self._registry.names(replica), [stepper.compressor], loaded
        )
        stepper.corrections.gain = corrections.Gain(**first["gain"])
        stepper.corrections.calm = corrections.Calm(**first.get("calm", {}))
        stepper.claims.last_step = first.get("claimed", stepper.claims.last_step)
        self._access.restored()

    def abandon(self, error: BaseException) -> None:
        self.member.abandon(error)

    def finish(self) -> None:
        """After an exception in one of its waits, it can be called again."""
        if self.finished:
            return
        self._stepper.refuse_if_showing("finish()")
        try:
            self.member.guarded(self._finish)
        except ThinwireError as error:
            self.abandon(error)
            raise

    def _finish(self) -> None:
        rounds = self.member.rounds
        if self._ending is None:
            self._stepper.steps.end()
            if not self._stepper.late:
                rounds.apply()
            self._ending = self._ending or self._last_rounds()
        while not self.finished:
            if self._stepper.closed:
                rounds.apply()
            try:
                next(self._ending, None)
            except BaseException as error:  # Unlike a round, a collective cannot be taken up again.
                self.abandon(error)
                raise

    def _last_rounds(self) -> Generator[None]:
        member, replica = self.member, self.member.rounds.replica
        if failure := member.rounds.failure:
            raise failure
        self._stepper.closed, self._layers = True, self._last_layers()
        self._access.gate.open_all()
        self._access.follow_storage()
        pinned, seconds = self._pinned(), member.steering.lossless_seconds
        result = yield from conclude(
            member.rounds, member.group, pinned, self._stepper.news, seconds
        )
        self._access.gate.open_all()
        masters = self._registry.masters()
        settled = self._registry.number.keys() | {id(copy) for copy, _ in masters}
        member.agree_on_the_rest(settled, result.source, result.loaded)
        replica.conclude(result.values)
        for copy, master in masters:  # The loop would do this after a step.
            copy.data.copy_(master.data)
        member.close(None)

    def _pinned(self) -> Pinned:
        """The values that the loop has written, or keeps writing."""
        replica, loaded = self.member.rounds.replica, self._access.was_loaded
        constrained = set(np.flatnonzero(replica.edits >= _OFTEN).tolist()) - loaded
        replica.show(shared=False, tensors=[t for t in constrained if replica.showing[t]])
        origins = dict.fromkeys(constrained, Origin.CONSTRAINED) | dict.fromkeys(
            loaded, Origin.LOADED
        )
        pinned = {t: (origin, replica.weights[t].clone()) for t, origin in origins.items()}
        for t in set(replica.written(undone=False)) - pinned.keys():
            origin = Origin.DISCRETE if replica.compare(t).is_discrete() else Origin.WRITTEN
            pinned[t] = origin, replica.weights[t].clone()
        return pinned
