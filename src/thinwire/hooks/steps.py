"""Turns PyTorch's calls into steps. A step is a backward pass and all the updates that follow it.

It ends when no optimizer has fresh gradients left. If one has some and never uses them, as in a
GAN, the step is paused, and ends when they are cleared or a weight is next used.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
from torch.optim import Optimizer

from thinwire.errors import InputError
from thinwire.hooks import optimizers as calls
from thinwire.hooks.backward import Passes, Spent, after_backward, in_backward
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
    ending: bool = False


class Listener(Protocol):
    def guarded[T](self, work: Callable[..., T], *args: Any) -> T:
        """All other calls are made through this one."""

    def begin(self, moved: bool = False) -> Step:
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


def parameters_of(optimizer: Optimizer) -> Iterator[torch.nn.Parameter]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


class Steps:
    """`optimizers()` are those known to train the model, and `follows` takes on others."""

    def __init__(
        self,
        listener: Listener,
        optimizers: Callable[[], Sequence[Optimizer]],
        follows: Callable[[Optimizer], bool],
        undo: ExitStack,
    ) -> None:
        self._listener, self._optimizers, self.follows = listener, optimizers, follows
        self.open: Step | None = None
        self._last: Step | None = None
        self._spent = Spent()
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

    def before_step(self, optimizer: Optimizer) -> None:
        self._skips.watch(optimizer)
        if not self._is_idle(optimizer):
            _refuse_capture()
            self._listener.guarded(self._before, optimizer)

    def _is_idle(self, optimizer: Optimizer) -> bool:
        """Whether this call belongs to no backward pass."""
        if (
            self.open is None
            and self._last is not None
            and self._last.in_backward
            and not in_backward()
        ):
            return not self._spent.any_fresh(parameters_of(optimizer))  # A stand-in for the hooks.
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
            self.open = self._listener.begin()
        return self.open

    def _done(self, step: Step, optimizer: Optimizer) -> None:
        step.done.append(optimizer)
        if in_backward() or len(self._optimizers()) > 1:
            self._spent.mark(parameters_of(optimizer))
        if not in_backward():
            self._end_if_done()
        elif not step.in_backward:
            step.in_backward = True
            after_backward(partial(self._listener.guarded, self._end_if_done))

    def _end_if_done(self) -> None:
        if (step := self.open) is None:
            return
        done = set(step.done)
        others = (each for each in self._optimizers() if each not in done)
        if any(self._spent.any_fresh(parameters_of(each)) for each in others):
            self._listener.pause(step)
        else:
            self.end()

    def _on_cleared(self) -> None:
        if self.open is not None and not in_backward() and not calls.is_moving():
            self._listener.guarded(self._end_if_done)

    def end(self) -> None:
        """End the step that is open, if any."""
        if (step := self.open) is not None:
            self._listener.send(step)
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


def _refuse_capture() -> None:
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
