"""Turns PyTorch's calls into steps. A step is a backward pass and all the updates that follow it.

If another optimizer is expected, the step is paused. Should that one not come, the step ends when
a weight is next used, or after a few seconds.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
from torch.optim import Optimizer

from thinwire.errors import InputError
from thinwire.hooks import optimizers as calls
from thinwire.hooks.backward import Passes, after_backward, in_backward
from thinwire.hooks.clock import Clock
from thinwire.hooks.company import Company, parameters_of
from thinwire.hooks.skips import Skips, largest_gradient

_PATIENCE = 3  # Passes after which weights that change with no step are taken to be trained so.


@dataclass
class Step:
    """One that is under way."""

    number: int
    coefficients: Any
    moved: list[Optimizer | None] = field(default_factory=list)
    """What has begun to move the weights. None stands for gradient hooks."""
    done: list[Optimizer] = field(default_factory=list)
    """The optimizers that have stepped, or been skipped."""
    in_backward: bool = False
    paused: bool = False
    ending: bool = False
    overdue: bool = False
    """Whether the clock has ended it, or the step that it goes on from."""
    goes_on: bool = False
    """Whether it is more of the last step, which ended before all its optimizers had come."""


class Listener(Protocol):
    def guarded[T](self, work: Callable[..., T], *args: Any) -> T:
        """All other calls are made through this one."""

    def aside(self, work: Callable[..., None], *args: Any) -> None:
        """The same, from another thread than the loop's, which must not use a weight meanwhile."""

    def check(self) -> None:
        """An optimizer is being called. This alone is not `guarded`."""

    def begin(self, moved: bool = False, goes_on: bool = False) -> Step:
        """A step begins. Unless it has `moved` weights already, a change is the loop's write."""

    def prepare(self, optimizer: Optimizer) -> None:
        """This optimizer is about to move its weights."""

    def record(self, step: Step, optimizer: Optimizer) -> None:
        """It has."""

    def pause(self, step: Step) -> None:
        """Call `end` before any weight is used."""

    def send(self, step: Step) -> None:
        """The step is over. After an exception, this is called again."""

    def hold_back(self) -> None:
        """The next pass is about to begin."""

    def written(self) -> int | None:
        """A checksum of the weights that the loop has written, if there are any."""


class Steps:
    """`optimizers()` are those known to train the model, and `follows` takes on others."""

    def __init__(
        self,
        listener: Listener,
        optimizers: Callable[[], Sequence[Optimizer]],
        follows: Callable[[Optimizer], bool],
        undo: ExitStack,
    ) -> None:
        self._listener, self._company, self.follows = listener, Company(optimizers), follows
        self.open: Step | None = None
        self._last: Step | None = None
        self._clock = Clock(partial(listener.aside, self._on_tick))
        self._skips = Skips(partial(listener.guarded, self._skip), self._on_cleared, undo)
        # Only until an optimizer has stepped: a hook for each tensor would slow every pass.
        trained = {p for each in optimizers() for p in parameters_of(each) if p.requires_grad}
        self._passes = Passes(trained, partial(listener.guarded, self._on_pass))
        self._marks: list[int] = []
        self._by_hooks = False
        self._collectives: int | None = None
        for optimizer in optimizers():
            self._skips.watch(optimizer)
        calls.listen(self)
        undo.callback(calls.stop_listening, self)
        undo.callback(self._passes.stop)
        undo.callback(self._clock.stop)

    def before_step(self, optimizer: Optimizer) -> None:
        self._skips.watch(optimizer)
        if not self._is_idle(optimizer):
            self._listener.check()
            self._listener.guarded(self._before, optimizer)

    def _goes_on(self, optimizer: Optimizer) -> bool:
        """Whether there has been no backward pass for it since the last step, which lacked it."""
        if (last := self._last) is None or self.open is not None or in_backward():
            return False
        lacked = len(self._company.optimizers()) > 1 and optimizer not in last.done
        return (lacked or last.in_backward) and not self._company.is_fresh(optimizer)

    def _is_idle(self, optimizer: Optimizer) -> bool:
        """Whether this call will move nothing, and belongs to no pass of its own."""
        if self._last and self._goes_on(optimizer) and largest_gradient(optimizer) <= 0:
            self._last.done += [optimizer] * (optimizer not in self._last.done)
            self._company.ended(self._last.done)
            return True
        rates = [group.get("lr") for group in optimizer.param_groups]
        stopped = all(
            rate is not None and getattr(rate, "is_cpu", True) and rate == 0 for rate in rates
        )
        return stopped and largest_gradient(optimizer) == 0  # How PyTorch has it make its state.

    def _before(self, optimizer: Optimizer) -> None:
        step = self._step_for(optimizer)
        self._listener.prepare(optimizer)
        step.moved.append(optimizer)
        if self._last is None:
            self._collectives = calls.collectives()

    def after_step(self, optimizer: Optimizer) -> None:
        if self.open is not None and optimizer in self.open.moved:
            self._listener.guarded(self._after, self.open, optimizer)

    def _after(self, step: Step, optimizer: Optimizer) -> None:
        self._skips.stepped(optimizer)
        if self._last is None and calls.collectives() != self._collectives:
            _refuse_sharding(optimizer)
        if not self._by_hooks:
            self._passes.stop()
        self._listener.record(step, optimizer)
        self._done(step, optimizer)

    def _skip(self, optimizer: Optimizer) -> None:
        self._done(self._step_for(optimizer), optimizer)

    def skip(self) -> None:
        """The user says that this pass has no further update."""
        if self.open is not None and self.open.ending:
            self.end()
        if self._skips.asked() and self.open is None:
            self.open = self._listener.begin()
        self.end()

    def _step_for(self, optimizer: Optimizer) -> Step:
        step = self.open
        if step is not None and (step.ending or optimizer in step.moved or optimizer in step.done):
            self.end()
        if self.open is None:
            goes_on = self._goes_on(optimizer)
            step = self._listener.begin(goes_on=goes_on)
            if goes_on and self._last:
                step.goes_on, step.overdue, step.done = True, self._last.overdue, [*self._last.done]
            self.open = step
        self.open.paused = False
        return self.open

    def _done(self, step: Step, optimizer: Optimizer) -> None:
        step.done.append(optimizer)
        if in_backward() or len(self._company.optimizers()) > 1:
            self._company.spend(optimizer)
        if not in_backward():
            self._end_if_done()
        elif not step.in_backward:
            step.in_backward = True
            after_backward(partial(self._listener.guarded, self._end_if_done))

    def _end_if_done(self) -> None:
        if (step := self.open) is None:
            return
        if not self._company.expects_more(step.done):
            return self.end()
        self._listener.pause(step)
        step.paused = True
        self._clock.watch(step)

    def _on_cleared(self) -> None:
        """A step that an exception cut short must not keep the others waiting."""
        if self.open is not None and not self.open.paused:
            self._listener.guarded(self.end_if_paused)

    def _on_tick(self, step: object) -> None:
        """A peer may be waiting for this step's round, while this rank waits for that peer."""
        if self.open is not None and self.open is step and self.open.paused:
            self.open.overdue = True
            self.end()

    def end(self) -> None:
        """End the step that is open, if any."""
        if (step := self.open) is not None:
            self._listener.send(step)
            self._company.ended(step.done)
            self._last, self.open = step, None
            self._listener.hold_back()

    def end_if_paused(self) -> None:
        """The same, unless weights are moving at this moment, as when a signal's handler saves."""
        if self.open is not None and not calls.is_moving() and not in_backward():
            self.end()

    # Updates that are made in gradient hooks, with no optimizer.

    def _on_pass(self, parameter: torch.Tensor) -> None:
        if calls.is_moving():
            return
        if self._by_hooks:
            self.end()
            self.open = self._listener.begin()
        mark = self._listener.written()
        after_backward(partial(self._listener.guarded, self._after_pass, mark))
        cleared = parameter.grad is None or not parameter.grad.to_dense().any()
        self._marks = [*self._marks, mark] if mark is not None and cleared else []
        if len(set(self._marks)) >= _PATIENCE:
            raise InputError(
                "the loop changes the weights after each backward pass, and never calls "
                "optimizer.step(), so the ranks would train apart. Call it after your update: "
                "with lr=0, it only marks the end of a step."
            )

    def _after_pass(self, before: int | None) -> None:
        if not self._by_hooks and (self._last or self.open or self._listener.written() == before):
            return
        self._by_hooks = True
        self.open = step = self.open or self._listener.begin(moved=before is None)
        step.moved.append(None)
        step.in_backward = True
        self._end_if_done()


def refuse_capture() -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise InputError(
            "optimizer.step() is being captured in a CUDA graph, whose replays would send nothing. "
            "Capture the forward and backward passes alone, and step outside the graph."
        )


def _refuse_sharding(optimizer: Optimizer) -> None:
    """For an optimizer that ran a collective in its first step."""
    kept = {bool(optimizer.state.get(p)) for p in parameters_of(optimizer) if p.grad is not None}
    if len(kept) == 2:
        raise sharded(f"{type(optimizer).__name__} shares its step out among the ranks")


def sharded(what: str) -> InputError:
    return InputError(
        f"{what}, which needs dense traffic between them in each step. Give every rank the whole "
        "model, and an optimizer that steps all of it, such as torch.optim.AdamW."
    )
