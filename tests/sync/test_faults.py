"""Peers that fall silent, links that lose frames, and ranks that are only slow."""

import random
import threading
import time

import pytest
import torch

import thinwire
from tests.loops import CutNetwork, agreed, dense, fit, flat, mlp, push, sgd, trained
from tests.sync.test_routes import LINE
from thinwire.lab.simulate import simulate
from thinwire.sync.state import owed


@pytest.mark.parametrize(("victim", "topology"), [(2, None), (0, LINE)])
def test_every_survivor_names_the_silent_rank_and_stays_whole(victim, topology):
    cut = threading.Event()

    def script(me):
        model = mlp()
        optimizer = sgd(model, momentum=0)
        sync = me.attach(
            model, optimizer, ratio=20, timeout=2, topology=topology, pattern="multicast"
        )
        fit(model, optimizer, me.rank, 3, push)
        before = [model.state_dict(), owed(sync.state_dict())]
        me.barrier.wait()
        cut.set()
        with pytest.raises(thinwire.PeerLost) as caught:
            fit(model, optimizer, me.rank, [3, 4], push)
        # The step whose round was lost is still owed in full.
        gradient = torch.autograd.grad(push(model, me.rank, 3), model[2].weight)[0]
        expected = before[1]["2.weight"] - 0.05 * gradient / 3
        torch.testing.assert_close(owed(sync.state_dict())["2.weight"], expected)
        assert torch.equal(model.state_dict()["2.weight"], before[0]["2.weight"])
        raise caught.value

    network = CutNetwork(lambda *pair: cut.is_set() and victim in pair)
    errors = simulate(3, script, network.listen, keep_errors=True)
    assert all(isinstance(error, thinwire.PeerLost) for error in errors), errors
    assert [error.rank for rank, error in enumerate(errors) if rank != victim] == [victim] * 2


def test_a_slow_rank_is_waited_for():
    def dawdle(model, rank, step):
        time.sleep(3 * ((rank, step) == (1, 2)))
        return push(model, rank, step)

    result = agreed(simulate(2, trained(4, loss=dawdle, ratio=1, timeout=2)))
    torch.testing.assert_close(result, dense(mlp(), 2, 4, push))


def test_a_stall_names_each_ranks_round():
    def script(me):
        model = mlp()
        optimizer = sgd(model)
        me.attach(model, optimizer, ratio=20, stall_timeout=2)
        try:
            fit(model, optimizer, me.rank, 9 if me.rank else 2)
        finally:
            me.barrier.wait()
        fit(model, optimizer, me.rank, 9)

    for error in simulate(2, script, keep_errors=True):
        assert "rank 0 at round 2, rank 1 at round 3" in str(error)


@pytest.mark.parametrize("options", [{}, {"pattern": "merge", "topology": LINE}])
def test_lost_frames_cost_only_time(options):
    chance, begun = random.Random(1), threading.Event()
    network = CutNetwork(lambda *_: begun.is_set() and chance.random() < 0.15)

    def loss(model, rank, step):
        (begun.set if step < 7 else begun.clear)()
        return push(model, rank, step)

    script = trained(loss=loss, ratio=10, timeout=4, **options)
    assert torch.equal(agreed(simulate(3, script, network.listen)), agreed(simulate(3, script)))
    assert network.lost


def test_a_rank_that_raises_is_named_at_once():
    def script(me):
        model = mlp()
        optimizer = sgd(model)
        with me.attach(model, optimizer, timeout=1000):
            fit(model, optimizer, me.rank, 2 if me.rank == 1 else 9)
            assert me.rank != 1, "out of data"
        return flat(model)

    first, second, third = simulate(3, script, keep_errors=True)
    assert isinstance(second, AssertionError)
    assert (first.rank, third.rank) == (1, 1)
    assert "out of data" in str(first)
