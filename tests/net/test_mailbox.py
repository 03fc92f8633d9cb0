"""Waits that are cut short at any line, nested in one another, or hopeless."""

import itertools
import sys
import threading
import time
from functools import partial

import pytest

from tests.net.meshes import fetch, payload, post, running
from thinwire.errors import PeerLost, ThinwireError
from thinwire.net.mailbox import Mailbox
from thinwire.net.message import Key, Kind, Message

KEYS = [Key(Kind.ROUND, origin, 3) for origin in (0, 1)]
MESSAGES = [Message(key, 0, bytes([key.origin]), 0.0) for key in KEYS]


def mailbox(*messages, stall_timeout=60):
    made = Mailbox(["rank 0", "rank 1"], stall_timeout)
    for message in messages:
        made.put(message)
    return made


def poll(box, keys=KEYS, seconds=0):
    return box.poll(keys, time.monotonic(), seconds)


def test_messages_stay_until_their_round_is_released():
    other = Message(Key(Kind.RESIDUAL, 1, 0), 0, b"", 0.0)
    box = mailbox(MESSAGES[0], other)
    assert poll(box) is None
    box.put(MESSAGES[1])
    box.release(3)
    assert poll(box) == poll(box) == MESSAGES
    box.release(4)
    assert not box.has(KEYS[:1])
    assert poll(box, [other.key]) == [other]
    box.discard([other.key])
    assert poll(box, [other.key]) is None


def test_a_stall_counts_from_the_first_of_many_polls():
    box = mailbox(stall_timeout=5)
    box.progressed -= 10
    assert poll(box) is None
    with pytest.raises(ThinwireError, match="no progress for 5 s"):
        box.poll(KEYS, time.monotonic() - 6, 0)


def test_a_rank_that_left_is_named_only_for_rounds_that_it_missed():
    box = mailbox()
    box.depart(1, 4)
    assert poll(box) is None
    with pytest.raises(PeerLost, match="rank 1 left after 4 rounds"):
        poll(box, [Key(Kind.ROUND, 1, 4)])


def at_line(number, action, body):
    """Run `body`, and `action` before its line `number`. Returns whether there was such a line."""
    lines = itertools.count()

    def trace(frame, event, argument):
        if event == "line" and next(lines) == number:
            action()
        return trace

    sys.settrace(trace)
    try:
        body()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)
    return next(lines) > number


def interrupt():
    raise KeyboardInterrupt


def test_an_exception_at_any_line_leaves_it_working():
    for line in itertools.count():
        box = mailbox(MESSAGES[0])
        if not at_line(line, interrupt, lambda box=box: (poll(box, seconds=0.002), box.release(3))):
            break
        sender = threading.Thread(target=box.put, args=[MESSAGES[1]], daemon=True)
        sender.start()
        assert poll(box, seconds=30) == MESSAGES
        sender.join()
    assert line > 20


def test_a_handler_may_poll_at_any_line_of_another_poll():
    for line in itertools.count():
        box, found = mailbox(MESSAGES[0]), []

        def handler(box=box, found=found):
            threading.Thread(target=box.put, args=[MESSAGES[1]]).start()
            found.append(poll(box, seconds=30))
            box.release(4)

        if not at_line(line, handler, lambda box=box: poll(box, seconds=0.002)):
            break
        assert found == [MESSAGES]
    assert line > 20


def test_a_spread_that_is_cut_short_and_repeated_is_sent_once():
    with running(2, timeout=1000) as (network, (ours, theirs)):
        pieces = []
        network.lose = lambda source, target, frame: len(frame) > 100 and pieces.append(frame)
        for line in itertools.count():
            was_cut = at_line(line, interrupt, partial(ours.spread, *arguments(line)))
            post(ours, line)
            assert fetch(theirs, line, origins=[0]) is True
            if not was_cut:
                break
        ours.quiesce()
        assert len(pieces) == 3 * (line + 1) > 15


def arguments(number):
    return [(0, 250)], Key(Kind.ROUND, 0, number), payload(0, number)


def test_an_abort_that_is_cut_short_reaches_all_ranks_or_none():
    for line in itertools.count():
        with running(2, timeout=1000) as (_, (ours, theirs)):
            was_cut = at_line(line, interrupt, partial(ours.abort, ThinwireError("stop")))
            ours.quiesce()
            if ours.mailbox.failure:
                assert str(fetch(theirs, 0)) == "stop"
            else:
                post(ours, 0)
                assert fetch(theirs, 0, origins=[0]) is True
        if not was_cut:
            break
    assert line > 5
