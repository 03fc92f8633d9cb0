"""Exceptions and signals at any moment of a round: no stall, and no update lost or doubled."""

import itertools
import random
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import thinwire
from tests.loops import agreed, fit, flat, loss_of, member, mlp, push, shared
from tests.processes import spawn, succeeded
from thinwire.lab.simulate import simulate

SOURCE = str(Path(thinwire.__file__).parent)


class Struck(BaseException):
    pass


def small(dtype=torch.float32):
    """`finish` delivers it whole, so all movement can be added up."""
    return mlp(width=12).to(dtype)


def strike_after(lines, places):
    """Raise in this thread, before it runs that many more lines of thinwire."""
    left = itertools.count(lines, -1)

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(SOURCE):
            return None
        if event == "line" and not next(left):
            places.append((frame.f_code.co_filename, frame.f_lineno))
            raise Struck
        return trace

    sys.settrace(trace)


class Counted(torch.optim.SGD):
    """Adds up its own updates, each together with the change of the weight."""

    def __init__(self, parameters):
        super().__init__(parameters, 0.05, momentum=0.5)  # The momentum only calls for a lead.
        self.moved = [torch.zeros_like(p) for p in self.param_groups[0]["params"]]

    def step(self):
        parameters = self.param_groups[0]["params"]
        changes = [-0.05 * p.grad for p in parameters]
        torch.foreach.add_([*(p.data for p in parameters), *self.moved], changes * 2)

    @property
    def total(self):
        return torch.cat([moved.view(-1) for moved in self.moved])


def assert_all_arrived_once(results, dtype=torch.float32):
    weights, moved = zip(*results, strict=True)
    expected = flat(small(dtype)) + sum(moved) / len(moved)
    # One rank's share of one step moves a weight by about 0.02.
    torch.testing.assert_close(agreed(weights), expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"ratio": 8},
        {"ratio": 8, "pattern": "merge"},
        {"ratio": 1},
        {"ratio": 8, "late": True},
        {"ratio": 8, "sync_every": 2, "schedule": False},
        {"ratio": 8, "dtype": torch.float64},
    ],
    ids=str,
)
def test_an_exception_at_any_line(options):
    options, places = dict(options), []
    dtype = options.pop("dtype", torch.float32)

    def script(me):
        model, chance = small(dtype), random.Random(me.rank)
        optimizer, steps = Counted(model.parameters()), itertools.count()
        with me.attach(model, optimizer, stall_timeout=30, **options):
            for _ in range(100):
                with suppress(Struck):
                    strike_after(chance.randrange(2500), places)
                    for step in steps:
                        fit(model, optimizer, me.rank, [step], push)
                        if step % 7 == me.rank:
                            model.state_dict()
                sys.settrace(None)
            fit(model, optimizer, me.rank, 1, push)
        return flat(model), optimizer.total

    assert_all_arrived_once(simulate(2, script), dtype)
    assert len(places) == 200
    assert len(set(places)) > 80


def under_signals(rank, handler):
    model, chance, count = small(), random.Random(rank), itertools.count()
    optimizer = Counted(model.parameters())
    sync = thinwire.attach(model, optimizer, ratio=8, stall_timeout=30)

    def on_signal(*_):
        if handler == "raises":
            raise Struck
        assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
        assert sync.state_dict()["tensors"]
        handled.append(True)

    signal.signal(signal.SIGALRM, on_signal)
    for _ in range(250):
        handled = []
        with suppress(Struck):
            signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 4e-3))
            while not handled:
                fit(model, optimizer, rank, [next(count)], push)
    assert signal.getsignal(signal.SIGALRM) is on_signal
    sync.finish()
    return flat(model), optimizer.total


@pytest.mark.parametrize("handler", ["raises", "saves"])
def test_a_signal_at_any_moment(handler):
    assert_all_arrived_once(succeeded(spawn(2, under_signals, handler)))


def test_a_signal_while_gradients_are_inspected_leaves_autograd_on(monkeypatch):
    def strike(*_):
        raise Struck

    def script(me):
        model = small()
        optimizer = Counted(model.parameters())
        me.attach(model, optimizer, ratio=8)
        push(model, 0, 0).backward()
        me.barrier.wait()
        if me.rank == 0:
            with monkeypatch.context() as patch, pytest.raises(Struck):
                patch.setattr(torch.no_grad, "__exit__", strike)
                optimizer.zero_grad()
        me.barrier.wait()
        return torch.is_grad_enabled()

    assert simulate(2, script) == [True, True]


def interrupted_in_finish(rank):
    model = small()
    optimizer = Counted(model.parameters())
    sync = thinwire.attach(model, optimizer, ratio=8, stall_timeout=30)
    torch.distributed.init_process_group("gloo")
    fit(model, optimizer, rank, 3, push)
    if rank == 0:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(KeyboardInterrupt):
            sync.finish()
    torch.distributed.barrier()
    sync.finish()
    return flat(model), optimizer.total


def test_finish_can_be_called_again_after_ctrl_c():
    assert_all_arrived_once(succeeded(spawn(2, interrupted_in_finish)))


def test_out_of_memory_in_a_round_keeps_no_peer_waiting():
    class Short(thinwire.EntropyRule):
        def choose(self, residual, level, limit, seed):
            if seed == 1 << 32 | 3:  # Rank 1's third round.
                raise torch.OutOfMemoryError
            return super().choose(residual, level, limit, seed)

    def script(me):
        model, skipped = small(), 0
        optimizer = Counted(model.parameters())
        with me.attach(model, optimizer, ratio=5, rule=Short(), schedule=False) as sync:
            for step in range(6):
                try:
                    fit(model, optimizer, me.rank, [step], loss_of)
                except torch.OutOfMemoryError:
                    skipped += 1
                me.barrier.wait()  # As when the loop all-reduces its loss.
            assert (skipped, member(sync).rounds.last.number) == (me.rank, 5)
            during = shared(model)
        return during, (flat(model), optimizer.total)

    during, results = zip(*simulate(2, script), strict=True)
    agreed(during)
    assert_all_arrived_once(results)
