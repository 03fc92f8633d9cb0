"""The survivors of a failure hold the same messages: in random histories, and on real meshes."""

import itertools
import random
import threading
from collections import defaultdict, deque

import pytest

from tests.net.meshes import fetch, on_each, post, running, until
from thinwire.errors import PeerLost, ThinwireError
from thinwire.net.flush import Copy, Flush, Report
from thinwire.net.message import Key, Kind


def history(seed):
    """Members fail, die and notice deaths in any order. The dead lose some of what they sent."""
    chance = random.Random(seed)
    nodes = chance.randint(2, 6)
    workers = range(chance.randint(max(nodes - 1, 2), nodes))
    keys = [Key(Kind.ROUND, *place) for place in itertools.product(workers, range(3))]
    held = [{k for k in keys if chance.random() < 0.3 and n in workers} for n in range(nodes)]
    released = [int(chance.random() < 0.2) for _ in range(nodes)]
    alive, deaths = set(range(nodes)), chance.randrange(nodes)
    flushes, wires, verdicts = {}, defaultdict(deque), {}

    def act(node, call):
        outbox = []
        if node not in flushes:
            start = Report(frozenset(range(nodes)), released[node], frozenset(held[node]))
            flushes[node] = Flush(node, workers, start)
            outbox = flushes[node].exclude(())
        flush = flushes[node]
        for target, event in outbox + call(flush):
            assert not isinstance(event, Copy) or event.key in flush.held
            wires[node, target].append(event)
        if flush.decided:
            verdict = {key for key in flush.held if key.round >= max(released)}
            assert verdicts.setdefault(node, verdict) == verdict, "it changed its mind"

    act(chance.randrange(nodes), lambda flush: [])
    while True:
        listening = {n for n in alive if n not in flushes or not flushes[n].finished}
        moves = [(a, b, True) for (a, b), wire in wires.items() if wire and b in listening] + [
            (a, b, False)
            for b in sorted(listening)
            for a in range(nodes)
            if a not in alive and (b not in flushes or a in flushes[b].view)
        ]
        if not moves:
            break
        source, target, delivers = chance.choice(moves)
        if deaths and chance.random() < 0.06:
            deaths -= 1
            alive.remove(chance.choice(sorted(alive)))
        elif delivers:
            act(target, lambda flush, a=source, b=target: flush.receive(a, wires[a, b].popleft()))
        else:
            act(target, lambda flush, a=source: flush.exclude([a]))

    assert all(flushes[node].finished for node in alive)
    survivors = alive.intersection(workers)
    for node in survivors:
        assert verdicts[node] == verdicts[min(survivors)]
        assert verdicts[node] >= {key for key in held[node] if key.round >= max(released)}
    return len(survivors) > 1 and len(alive) < nodes


def test_survivors_decide_alike_in_random_histories():
    assert sum(map(history, range(1500))) > 300


def dies_after(network, victim, frames):
    """The victim's next `frames` pieces get out, and then it is cut off."""
    left = [frames]

    def lose(source, target, frame):
        left[0] -= source == victim and len(frame) > 100
        return left[0] < 0 and victim in (source, target)

    network.lose = lose


@pytest.mark.parametrize("hub", [None, 2], ids=["direct", "through the victim"])
def test_a_death_at_any_piece_of_a_round(hub):
    def crash(frames):
        with running(3, timeout=1.5, hub=hub) as (network, meshes):
            dies_after(network, 2, frames)

            def script(mesh):
                for slot in (0, 1):
                    post(mesh, 0, slot)
                return [fetch(mesh, *place) for place in [(0, 0), (0, 1), (1, 0)]]

            first, second, victim = on_each(meshes, script)
        assert isinstance(victim[-1], PeerLost)
        assert [x is True or x.rank for x in first] == [x is True or x.rank for x in second]
        assert {x.rank for x in first if x is not True} == {2}
        return sum(x is True for x in first)

    moments = range(12) if hub is None else range(1, 24, 2)  # It sends 12 pieces, or 24.
    assert set(on_each(moments, crash)) >= {0, 2}


def test_a_second_death_during_the_flush():
    """Only rank 2 has rank 3's message, and it dies having passed it to rank 1 but not rank 0."""
    with running(4) as (network, meshes):
        network.lose = lambda a, b, frame: a == 3 and b != 2
        post(meshes[3], 0)
        assert fetch(meshes[2], 0, origins=[3]) is True
        copies = []

        def lose(source, target, frame):
            dead = {3, 2} if len(copies) == 2 else {3}
            if source == 2 and bytes([255, 254, 253, 1]) in frame and len(copies) < 2:
                copies.append(target)
                return target == 0
            return bool(dead & {source, target}) or (bool(copies) and (source, target) == (2, 0))

        network.lose = lose
        assert on_each(meshes[:2], lambda mesh: fetch(mesh, 0, origins=[3])) == [True, True]
        assert copies == [0, 1]
        assert [fetch(mesh, 1).rank for mesh in meshes[:2]] == [3, 3]


def test_a_rank_that_aborts_and_leaves_hands_on_what_it_posted_before():
    with running(3, timeout=60) as (network, meshes):
        network.lose = lambda source, target, frame: source == 0 and len(frame) > 100
        post(meshes[0], 0)
        meshes[0].quiesce()
        network.lose = lambda source, target, frame: False
        error = meshes[0].abort(ThinwireError("out of data"))
        post(meshes[0], 1)
        assert fetch(meshes[0], 1, origins=[0]) is error
        meshes[0].close(0)
        for mesh in meshes[1:]:
            assert fetch(mesh, 0, origins=[0]) is True
            assert str(fetch(mesh, 1, origins=[0])) == "out of data"


def test_a_relay_stays_until_the_workers_that_it_joins_have_decided():
    star = running(3, timeout=60, hub=2, workers=2, joined=lambda *pair: 2 in pair)
    with star as (network, meshes):
        sound, network.lose = network.lose, lambda source, target, frame: target == 1
        post(meshes[0], 0)
        meshes[0].quiesce()
        meshes[2].abort(ThinwireError("full"))
        meshes[2].quiesce()
        threading.Timer(0.7, setattr, [network, "lose", sound]).start()
        meshes[2].close(0)
        assert [fetch(mesh, 0, origins=[0]) for mesh in meshes[:2]] == [True, True]


def test_survivors_that_cannot_reach_each_other_name_the_rank_between():
    with running(3, joined=lambda *pair: 1 in pair) as (network, meshes):
        network.lose = lambda *_: True
        assert [fetch(mesh, 0).rank for mesh in meshes[::2]] == [1, 1]


def test_other_waits_end_at_once_and_no_merge_follows_quiesce():
    with running(3, timeout=2) as (network, meshes):
        merged = []
        meshes[0].handlers[Kind.UP] = merged.append
        meshes[1].send(0, Key(Kind.UP, 1, 0), b"early")
        until(lambda: merged)
        # Rank 1 hears nothing of the failure, so the flush cannot end.
        network.lose = lambda source, target, frame: target == 1
        meshes[0].abort(ThinwireError("stop"))
        meshes[0].quiesce()
        meshes[1].send(0, Key(Kind.UP, 1, 1), b"late")
        meshes[1].send(0, after := Key(Kind.CONTROL, 1, 0), b"")
        until(lambda: meshes[0].mailbox.has([after]))
        assert [bytes(message.payload) for message in merged] == [b"early"]
        assert meshes[0].mailbox.poll([Key(Kind.ROUND, 1, 0)], 0, 0) is None
        with pytest.raises(ThinwireError, match="stop"):
            meshes[0].mailbox.poll([Key(Kind.CONTROL, 2, 0)], 0, 0)
        network.lose = lambda *_: False


def test_a_failed_mesh_ends_its_thread_unasked_and_still_takes_calls():
    before = set(threading.enumerate())
    with running(2, timeout=60) as (_, meshes):
        meshes[1].abort(ThinwireError("stop"))
        until(lambda: set(threading.enumerate()) <= before)
        done = []
        meshes[0].call(lambda: done.append(True))
        meshes[0].quiesce()
        assert done
