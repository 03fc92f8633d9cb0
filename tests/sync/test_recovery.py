"""After a rank is lost, the survivors agree, keep each of their updates once, and let go."""

import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from itertools import pairwise
from pathlib import Path

import pytest
import torch

import thinwire
from tests.loops import CutNetwork, agreed, dense, fit, flat, member, mlp, push, sgd, shared
from tests.sync.test_routes import network
from thinwire.lab.simulate import simulate
from thinwire.net.transport import MemoryNetwork
from thinwire.net.zeromq import ZeroMQTransport
from thinwire.route.topology import Topology
from thinwire.sync.state import owed


def plain(model):
    return sgd(model, momentum=0)


def survivors_push(model, rank, step):
    """Rank 2 all but stands still, so that what is lost with it does not count."""
    return push(model, rank, step) * (1 if rank < 2 else 1e-7)


def debt(state):
    return torch.cat([tensor.view(-1) for tensor in owed(state).values()])


class Dying(MemoryNetwork):
    """Once armed, rank 2 gets out so many more frames of data, and is then cut off."""

    def __init__(self, frames):
        super().__init__()
        self.left, self.armed = frames, False

    def carry(self, source, target, frame):
        self.left -= self.armed and source == 2 and len(frame) > 100
        if self.left >= 0 or 2 not in (source, target):
            super().carry(source, target, frame)


def dies_after(frames, options):
    dying = Dying(frames)

    def script(me):
        model = mlp()
        optimizer = plain(model)
        sync = me.attach(model, optimizer, timeout=3, **options)
        fit(model, optimizer, me.rank, 3, survivors_push)
        model.state_dict()
        me.barrier.wait()
        dying.armed = True
        with pytest.raises(thinwire.PeerLost), sync:
            fit(model, optimizer, me.rank, range(3, 30), survivors_push)
        return shared(model), sync.state_dict(), sync

    (x0, first, _), (x1, second, _), (_, third, _) = simulate(3, script, dying.listen)
    assert first["steps"] == second["steps"]
    expected = dense(mlp(), 3, first["steps"], survivors_push, plain)
    error = agreed([x0, x1]) + debt(first) + debt(second) - expected
    # What rank 2 had summed for the others is its own state, and is lost with it.
    if held := [merge["residual"].norm() for merge in third["merges"]]:
        assert error.norm() < 1.5 * torch.stack(held).norm()
        for merge in third["merges"]:
            for name, lo, hi in merge["blocks"]:
                start = sum(
                    map(torch.numel, list(owed(first).values())[: list(owed(first)).index(name)])
                )
                error[start + lo : start + hi] = 0
    assert error.abs().max() < 1e-5


@pytest.mark.parametrize(
    "options",
    [{"ratio": 20, "pattern": "multicast"}, {"ratio": 20, "pattern": "merge"}, {"ratio": 1}],
    ids=str,
)
def test_survivors_agree_wherever_in_a_round_a_rank_dies(options):
    with ThreadPoolExecutor(6) as pool:  # They mostly wait for the timeout.
        list(pool.map(dies_after, range(6), [options] * 6))


def test_merges_of_a_round_that_is_dropped_are_undone():
    def script(me):
        model = mlp()
        sync = me.attach(
            model, optimizer := plain(model), ratio=20, pattern="merge", topology=chain
        )
        with suppress(KeyError, thinwire.PeerLost), sync:
            fit(model, optimizer, me.rank, 3 if me.rank == 4 else 4, push)
            merger = member(sync).rounds.exchange.merger
            me.barrier.wait()
            mergers.append(merger)
            deadline = time.monotonic() + 30
            while not any(number == 3 for each in mergers for number, _ in [*each._journal]):
                assert time.monotonic() < deadline, "no part of the round was merged"
                time.sleep(0.01)
            me.barrier.wait()
            if me.rank == 4:
                raise KeyError
            fit(model, optimizer, me.rank, [4], push)
        return shared(model), debt(sync.state_dict())

    mergers, chain = [], network([(a, b, 1e6) for a, b in pairwise("abcde")])
    weights, debts = zip(*simulate(5, script), strict=True)
    expected = dense(mlp(), 5, 4, lambda m, r, s: push(m, r, s) * ((r, s) != (4, 3)), plain)
    torch.testing.assert_close(agreed(weights) + sum(debts), expected)


def test_saving_succeeds_though_a_peer_has_gone():
    def script(me):
        model = mlp()
        optimizer = plain(model)
        sync = me.attach(model, optimizer, ratio=20)
        fit(model, optimizer, me.rank, 3 if me.rank else 4, push)
        if me.rank:
            me.barrier.wait()
            sync.__exit__(None, KeyboardInterrupt(), None)
        else:
            me.barrier.wait()
        result = shared(model), debt(sync.state_dict())
        with pytest.raises(thinwire.PeerLost) if not me.rank else nullcontext(), sync:
            fit(model, optimizer, me.rank, 1 - me.rank, push)
        return result

    weights, debts = zip(*simulate(2, script), strict=True)
    expected = dense(mlp(), 2, 4, lambda m, r, s: push(m, r, s) * ((r, s) != (1, 3)), plain)
    torch.testing.assert_close(agreed(weights) + sum(debts), expected)


def test_a_peer_that_dies_in_finish_costs_a_clamped_model_nothing(monkeypatch):
    cut, flush = threading.Event(), thinwire.rounds.finish.flush
    monkeypatch.setattr("thinwire.rounds.finish.flush", lambda *args: cut.set() or flush(*args))

    def script(me):
        model = mlp(width=200)
        optimizer = sgd(model)
        sync = me.attach(model, optimizer, ratio=300, timeout=1)
        for step in range(8):
            fit(model, optimizer, me.rank, [step], push)
            model[2].weight.data.clamp_(-0.1, 0.1)
        before = model[2].weight.detach().clone(), owed(sync.state_dict())
        with pytest.raises(thinwire.PeerLost):
            sync.finish()
        torch.testing.assert_close(
            (model.state_dict()["2.weight"], owed(sync.state_dict())), before
        )
        assert before[1]["2.weight"].norm() > 1

    simulate(2, script, CutNetwork(lambda *_: cut.is_set()).listen)


def census():
    gc.collect()
    threads = sum(thread.name == "thinwire" for thread in threading.enumerate())
    return threads, len(list(Path("/proc/self/fd").iterdir()))


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="counts descriptors as Linux does")
@pytest.mark.parametrize("how", ["the loop raises", "finish raises", "finish after the error"])
def test_a_failed_run_releases_everything_and_can_still_be_saved(how):
    models = []

    def script(me):
        model = mlp(width=8)
        optimizer = plain(model)
        models.append(weakref.ref(model))
        sync = me.attach(model, optimizer, ratio=5)
        me.syncs.clear()
        if me.rank == 1:
            with suppress(KeyError), sync:
                fit(model, optimizer, 1, 2)
                raise KeyError
        elif how == "finish after the error":
            for attempt in (lambda: fit(model, optimizer, 0, 9),) * 2 + (sync.finish,):
                with pytest.raises(thinwire.PeerLost):
                    attempt()
        else:
            with pytest.raises(thinwire.PeerLost), sync:
                fit(model, optimizer, 0, 9 if how == "the loop raises" else 2)
        assert debt(sync.state_dict()).any()
        weights = flat(model)
        fit(model, plain(model), 0, 1)
        return weights

    before = census()
    agreed(simulate(2, script, ZeroMQTransport))
    assert all(now <= then for now, then in zip(census(), before, strict=True))
    assert [model() for model in models] == [None, None]


def test_a_checkpoint_holds_what_a_server_has_yet_to_pass_on():
    star = Topology.star(["a", "b", "c"], "hub", 1e6)

    def script(me):
        model = mlp()
        optimizer = plain(model)
        sync = me.attach(model, optimizer, ratio=20, topology=star)
        fit(model, optimizer, me.rank, 6, push)
        result = shared(model), debt(sync.state_dict())
        me.barrier.wait()
        return result

    weights, debts = zip(*simulate(3, script, relays=["hub"]), strict=True)
    expected = dense(mlp(), 3, 6, push, plain)
    assert (agreed(weights) + sum(debts) - expected).norm() < 0.04 * (expected - flat(mlp())).norm()
