"""Holds Python's signal handlers back while a round's state is changing.

A handler may raise, save or finish, so it runs only where any of those is safe: when the held
call ends, and whenever that waits for a peer. Whether a call is held is read from the stack, so no
flag can be left set.
"""

import _signal  # `signal` makes enums, which costs 30 times more.
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType

PULSE = 0.05
"""Seconds for which a wait may keep a handler from running."""

_PATIENCE = 1.0  # Seconds after which a second Ctrl-C is let through, wherever we are.
_NUMBERS = tuple(_signal.valid_signals())

type Handler = Callable[[int, FrameType | None], object]

_pending: dict[int, tuple[Handler, float]] = {}
_last: list[tuple[tuple[object, ...], dict[int, _Held]]] = [((), {})]  # Handlers seldom change.


class _Held:
    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _is_held(frame):
            since = _pending.setdefault(number, (self.handler, time.monotonic()))[1]
            if number != _signal.SIGINT or time.monotonic() < since + _PATIENCE:
                return
            del _pending[number]
        self.handler(number, frame)


def held[T](work: Callable[..., T], *args: object) -> T:
    """`work(*args)`, during which no handler runs but in `deliver`."""
    if threading.current_thread() is not threading.main_thread():
        return work(*args)
    ours = _stand_ins(tuple(map(_signal.getsignal, _NUMBERS)))
    try:
        for number, stand_in in ours.items():
            _signal.signal(number, stand_in)
        return work(*args)
    finally:
        for number, stand_in in ours.items():
            if _signal.getsignal(number) is stand_in:  # A handler may have set another.
                _signal.signal(number, stand_in.handler)
        if _pending and not _is_held(sys._getframe(1)):
            deliver()


def _stand_ins(handlers: tuple[object, ...]) -> dict[int, _Held]:
    if handlers != _last[0][0]:
        pairs = zip(_NUMBERS, handlers, strict=True)
        _last[0] = handlers, {n: _Held(h) for n, h in pairs if callable(h) and type(h) is not _Held}
    return _last[0][1]


def deliver() -> None:
    """Run the handlers that were held back."""
    if _pending and threading.current_thread() is threading.main_thread():
        for number in list(_pending):
            if waiting := _pending.pop(number, None):
                waiting[0](number, sys._getframe(1))


def _is_held(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code is not deliver.__code__:
        if frame.f_code is held.__code__:
            return True
        frame = frame.f_back
    return False
