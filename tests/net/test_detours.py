"""Silence marks a link down, and only a node that no one can reach is lost."""

import itertools
import logging
import random

import pytest

from tests.net.meshes import fetch, on_each, post, running, until
from thinwire.net.collective import Group
from thinwire.net.linkstate import PULSES, LinkState
from thinwire.net.message import Key, Kind


def component(node, pairs):
    found = {node}
    while more := {b for a, b in pairs if a in found and (b, a) in pairs} - found:
        found |= more
    return found


@pytest.mark.parametrize("seed", range(40))
def test_the_lost_are_exactly_those_out_of_reach_and_detours_lead_to_the_rest(seed):
    chance = random.Random(seed)
    nodes = range(chance.randint(2, 7))
    states = [LinkState(node, [set(nodes) - {a} for a in nodes]) for node in nodes]
    for pulses in (6, PULSES - 1):  # The first cuts heal too soon to lose anyone.
        working = {pair for pair in itertools.permutations(nodes, 2) if chance.random() < 0.7}
        for tick in range(4 * pulses + 16):
            pairs = set(itertools.permutations(nodes, 2)) if tick < 16 else working
            for a, b in sorted(pairs):
                states[b].merge(states[a].adverts)
            lost = [s.tick(0.25, {a for a, b in pairs if b == s.node}) for s in states]
            assert pulses > 6 or not any(lost)
    for source in nodes:
        near = component(source, working)
        assert lost[source].keys() == set(nodes) - near
        assert not near.intersection(lost[source].values())
        for target in near:
            path = [source]
            while path[-1] != target:
                path.append(states[path[-1]].detours.get(target, target))
                assert {tuple(path[-2:]), tuple(path[:-3:-1])} <= working
                assert len(path) <= len(nodes)


CUTS = {
    "both ways": {(1, 2), (2, 1)},
    "one way": {(1, 2)},
    "all but a line": {(a, b) for a in range(4) for b in range(4) if abs(a - b) > 1},
}


@pytest.mark.parametrize("cut", CUTS)
def test_all_traffic_goes_round_a_dead_link_exactly_once(cut):
    with running(4, timeout=2) as (network, meshes):
        pieces, got = itertools.count(), []
        meshes[2].handlers[Kind.UP] = lambda message: got.append(message.key.round)
        dead = set()

        def lose(source, target, frame):
            if len(frame) > 100 and next(pieces) == 50:
                dead.update(CUTS[cut])
            return (source, target) in dead

        network.lose = lose

        def script(mesh):
            for number in range(5):
                if mesh.node == 1:
                    mesh.send(2, Key(Kind.UP, 1, number), b"up", direct=True)
                post(mesh, number)
                assert fetch(mesh, number) is True
            nodes = Group(mesh, 4, 0).gather(mesh.node)
            mesh.close()
            return nodes, mesh.mailbox.failure

        assert on_each(meshes, script) == 4 * [([0, 1, 2, 3], None)]
        assert dead
        assert got == [0, 1, 2, 3, 4]


def test_a_link_that_comes_back_is_used_again_and_both_are_logged(caplog):
    caplog.set_level(logging.INFO, "thinwire")
    with running(3) as (network, meshes):
        network.lose = lambda *pair: set(pair[:2]) == {1, 2}
        until(lambda: "rank 1: the link to rank 2 is down" in caplog.messages)
        network.lose = lambda *_: False
        until(lambda: "rank 1: the link to rank 2 is up again" in caplog.messages)
        until(lambda: not meshes[1]._links.state.detours)
        before = meshes[1].links[2].bytes_sent
        meshes[1].send(2, key := Key(Kind.CONTROL, 1, 0), bytes(50_000))
        meshes[2].mailbox.take([key])
        meshes[1].quiesce()
        assert meshes[1].links[2].bytes_sent - before > 50_000
    assert "rank 0: rank 2 has left after 0 rounds" in caplog.messages


def test_the_rank_that_dies_is_named_and_not_one_whose_link_was_down(caplog):
    with running(3) as (network, meshes):
        network.lose = lambda *pair: set(pair[:2]) == {1, 2}
        until(lambda: meshes[1]._links.state.detours and meshes[2]._links.state.detours)
        network.lose = lambda *_: True
        assert [fetch(mesh, 0).rank for mesh in meshes[1:]] == [0, 0]
    assert any(message.startswith("rank 0 is lost") for message in caplog.messages)


def test_a_link_that_dies_unnoticed_does_not_hold_up_the_end():
    with running(3, timeout=1000) as (network, meshes):
        network.lose = lambda *pair: set(pair[:2]) == {1, 2}
        on_each(meshes, lambda mesh: mesh.close())
        assert [mesh.mailbox.failure for mesh in meshes] == [None] * 3


def test_a_node_that_is_stranded_by_another_leaving_is_not_blamed():
    state = LinkState(0, [{1, 2}, {0, 2}, {0, 1}])
    assert not any(state.tick(1, heard={1}) for _ in range(2 * PULSES))
    state.exclude([1])
    assert [state.tick(1, heard=()) for _ in range(PULSES)][-1] == {2: 1}
