"""What members agree on, how it changes, and what the log says of it."""

import dataclasses
import logging
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.loops import fit, mlp, sgd
from thinwire.errors import FrameError
from thinwire.lab.simulate import simulate
from thinwire.net.message import Key, Message
from thinwire.rounds.config import Config
from thinwire.rounds.notes import Note, seal, unseal

ROUTES = SimpleNamespace(pattern="multicast", merge=None, merge_trees=())
FIRST = Config(members=(0, 1, 2), shares=(1 / 3,) * 3, routes=ROUTES, ratio=10, reason="").extended(
    [("a", 5), ("b", 7)]
)


def carried(notes):
    payload, mark = seal(b"update", notes, 3)
    update, heard = unseal(Message(Key(0, 1, 0), mark, payload, 0.0))
    assert bytes(update) == b"update"
    return heard


def test_only_the_lowest_member_that_trains_is_heeded():
    proposals = {rank: Note(ratio=(20.0 + rank, "why")) for rank in range(3)}
    assert FIRST.after(4, proposals).ratio == 20
    second = FIRST.after(4, {0: Note(done=True)})
    assert (second.leader, second.epoch, second.first_round) == (1, 1, 5)
    assert second.after(5, proposals).ratio == 21
    assert second.after(5, {0: proposals[0], 2: Note(busy=0.1)}) is second
    with pytest.raises(dataclasses.FrozenInstanceError):
        second.ratio = 1


NOTES = st.builds(
    Note,
    done=st.sampled_from([None, True]),
    late=st.sampled_from([None, True, False]),
    ratio=st.none() | st.tuples(st.floats(1, 1000), st.text(max_size=3)),
    new=st.none() | st.lists(st.sampled_from([("c", 3, 0), ("d", 0, 1)]), min_size=1),
    order=st.sampled_from([None, [[(1, 2)], [(0, 1)]], [[(0, 2)]]]),
)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.dictionaries(st.integers(0, 2), NOTES))
def test_the_next_config_follows_from_the_notes_alone_and_covers_every_tensor(notes):
    config = FIRST.after(0, notes)
    assert FIRST.after(0, carried(dict(reversed(notes.items())))) == config
    assert sum(transfer.blocks.size for transfer in config.plan.transfers) == config.sizes.sum()
    assert sorted(config.plan.last_slot) == list(range(len(config.tensors)))


def test_a_note_on_an_unknown_topic_is_refused():
    text = b'{"0":{"weather":1}}'
    with pytest.raises(FrameError, match="damaged note"):
        unseal(Message(Key(0, 1, 0), 128, text + len(text).to_bytes(4, "little"), 0.0))


def test_the_log_has_the_start_each_decision_and_each_change_of_members(caplog):
    def script(me):
        model = mlp()
        with me.attach(model, optimizer := sgd(model)):
            fit(model, optimizer, me.rank, 12 if me.rank else 8)

    with caplog.at_level(logging.INFO, "thinwire"):
        simulate(2, script)
    said = "\n".join(message for message in caplog.messages if message.startswith("rank 1:"))
    for words in (
        "joined run",
        "the ratio is",
        "s step",
        "rank 0 has finished",
        "rank 1 leads",
        "after 12 steps",
    ):
        assert words in said
