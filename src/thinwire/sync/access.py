"""Decides what a weight holds when the loop reaches for it.

A pass that trains gets the view, and waits for each transfer just before it first needs it. A state
dict, or a pass that only scores, gets the shared weights, and they stay until training goes on.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch

from thinwire.errors import ThinwireError
from thinwire.hooks.gate import Gate, can_gate
from thinwire.sync.member import Member
from thinwire.sync.registry import Registry

_MOST_GATES = 256  # Closing and opening this many takes a few milliseconds.
_BUFFERS = -1  # The key of buffers that the leader's note may overwrite.


class Access:
    """Listens to the gate, and is the `Keeper` of the modules' state dicts.

    `end_step` ends a step that is paused.
    """

    def __init__(self, member: Member, registry: Registry, end_step: Callable[[], None]) -> None:
        self._member, self._registry, self._end_step = member, registry, end_step
        self._rounds, self.gate = member.rounds, Gate(self._on_use)
        self._lent: list[tuple[int, weakref.ref[torch.Tensor]]] = []  # Aliases in state dicts.
        self.first_uses: dict[int, float] | None = None
        """When each tensor was first used, in a pass that is being timed."""
        self.was_loaded: set[int] = set()
        """The tensors that `load_state_dict` has written since the last step."""
        self._shown = False  # Whether all have been given x since any was given the view.
        self._in_pass = False  # Whether a backward pass may yet need the weights as they are.
        self.blocks = 0
        """How many `shared()` blocks are open."""

    def _parameters(self, tensors: Iterable[int]) -> Iterator[tuple[int, torch.Tensor]]:
        return ((t, self._registry.parameters[t]) for t in tensors)

    def _aliases(self) -> list[tuple[int, torch.Tensor]]:
        self._lent = [(t, alias) for t, alias in self._lent if alias() is not None]
        return [(t, held) for t, alias in self._lent if (held := alias()) is not None]

    def close_all(self) -> None:
        self.gate.close([*enumerate(self._registry.parameters), *self._aliases()])

    def hold_back(self, timed: bool, late: bool) -> None:
        """After a step: wait now for tensors whose first use may go unseen, and gate the others.

        If the pass is to be `timed`, each has a gate of its own, even if its update is in.
        """
        rounds, gate, aliases = self._rounds, self.gate, self._aliases()
        self._shown = False
        gate.close(aliases)
        if late:
            return
        if (pending := rounds.pending) is not None:
            plan = pending.config.plan
            # The first transfer is needed at once. Its gates hide only what comes before the pass.
            if len(plan.transfers[0].tensors) > _MOST_GATES:
                rounds.apply(_BUFFERS)
            buffers = self._member.buffers.learned()
            if buffers and (gate.unproved or not all(map(can_gate, buffers))):
                rounds.apply(_BUFFERS)
            for t in gate.unproved.union(self._registry.aliases.foreign([t for t, _ in aliases])):
                rounds.apply(t)
            if not pending.applied:
                gate.close((_BUFFERS, buffer) for buffer in buffers)
            gate.close(
                self._parameters(t for done in plan.completed[pending.applied :] for t in done)
            )
        if timed:
            self.first_uses = {}
            gate.close(enumerate(self._registry.parameters))

    def pass_ended(self) -> dict[int, float]:
        """Open all gates. Returns the times of first use, if the pass was timed."""
        gate, first_uses, self.first_uses = self.gate, self.first_uses or {}, None
        self._in_pass = False
        if gate.closed:  # One with a gradient was read behind our back.
            showing = self._rounds.replica.showing
            unused = (self._registry.number.get(i) for i in gate.closed)
            gate.unproved |= {
                t
                for t in unused
                if t is not None
                and not showing[t]
                and self._registry.parameters[t].grad is not None
            }
            gate.open_all()
        return first_uses

    def before_forward(self) -> None:
        """The model is being called. A pass that scores it gets what a save would."""
        if torch.is_grad_enabled():
            self._in_pass = True
            if self.gate.unproved:  # Compiled code has no gates to tell us that training goes on.
                self._member.guarded(self._end_step)
                self._member.guarded(self.show_view)
        elif not (self._member.model.training or self._in_pass):
            self.before_state(whole=False)

    def _on_use(self, tensor: torch.Tensor, t: int, recorded: bool) -> None:
        own = t >= 0 and tensor is self._registry.parameters[t]
        if not (
            own
            and self._shown
            and not (recorded and tensor.requires_grad)
            and self._rounds.replica.showing[t]
        ):
            self._member.guarded(self._use, tensor, t, own, recorded)

    def _use(self, tensor: torch.Tensor, t: int, own: bool, recorded: bool) -> None:
        rounds, replica = self._rounds, self._rounds.replica
        self._end_step()
        if id(tensor) not in self.gate.closed:  # The end of the step has opened it.
            return None
        if t >= 0 and not own:
            self._apply_quietly()
            replica.show(shared=True, tensors=[t])
            self.gate.close(self._parameters([t]))
            return self.gate.open([tensor])
        ready = rounds.apply(t)
        if own and replica.showing[t]:
            if not (recorded and tensor.requires_grad):
                return None
            self.show_view()
        if own and self.first_uses is not None:
            self.first_uses[t], ready = rounds.metrics.clock(), []
        showing = replica.showing
        return self.gate.open(
            [tensor, *(self._registry.parameters[t] for t in ready if not showing[t])]
        )

    def _apply_quietly(self) -> None:
        """Saving never fails for a lost peer. The next step raises instead."""
        with suppress(ThinwireError):
            self._member.guarded(self._end_step)
        with suppress(ThinwireError):
            self._member.guarded(self._rounds.apply)

    def follow_storage(self) -> None:
        if self.was_loaded:
            names = self._rounds.replica.names
            self._member.own(self._registry.follow_replaced({t: names[t] for t in self.was_loaded}))
        if moved := set(self._registry.follow_storage(self._rounds.replica)):
            self.gate.open(alias for t, alias in self._aliases() if t in moved)
            self._lent = [(t, alias) for t, alias in self._lent if t not in moved]

    def show_shared(self) -> None:
        """Give every tensor x, unless the loop has written it."""
        self._apply_quietly()
        self.follow_storage()
        self._rounds.replica.show(shared=True)
        self.gate.open_all()
        if not self.blocks:
            self.gate.close(self._parameters(np.flatnonzero(self._rounds.replica.showing).tolist()))
        self._shown, self.first_uses = True, None

    def show_view(self) -> None:
        """Go back to training."""
        showing = np.flatnonzero(self._rounds.replica.showing).tolist()
        if showing and not self.blocks:
            self._shown = False
            self.follow_storage()
            self._rounds.replica.show(shared=False, tensors=showing)
            self.gate.open(parameter for _, parameter in self._parameters(showing))
            self.gate.close(self._aliases())

    @contextmanager
    def shared(self) -> Iterator[None]:
        self.blocks += 1
        try:
            self._member.guarded(self.show_shared)
            yield
        finally:
            self.blocks -= 1
            if not self._member.finished:
                self._member.guarded(self.show_view)

    def restored(self) -> None:
        """All tensors have been given the view, and loads have been taken in."""
        self._shown, self.was_loaded = False, set()
        self.gate.open_all()
        self.gate.close(self._aliases())

    def release(self) -> None:
        """The hooks are going. If the run has not finished, the model is left with x."""
        self.gate.open_all()
        if self._rounds.failure:
            self._rounds.replica.show(shared=True)

    def before_state(self, whole: bool) -> None:
        if whole or not self._shown:
            self._member.guarded(self.show_shared)

    def lend(self, parameter: torch.Tensor, alias: torch.Tensor) -> None:
        if (t := self._registry.number.get(id(parameter))) is not None and type(
            alias
        ) is torch.Tensor:
            self._lent.append((t, weakref.ref(alias)))

    def loaded(self, parameter: torch.Tensor) -> None:
        if (t := self._registry.number.get(id(parameter))) is not None:
            self.was_loaded.add(t)
