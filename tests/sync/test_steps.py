"""A step is one backward pass, however its updates are made."""

import copy
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import thinwire
from tests.loops import agreed, dense, fit, flat, loss_of, member, mlp, push, sgd, shared
from tests.processes import spawn, succeeded
from thinwire.hooks.gate import Awaited
from thinwire.lab.simulate import simulate
from thinwire.weights.replica import Replica


def plain(model):
    return sgd(model, momentum=0)


def muon_and_adamw(model):
    rest = [p for p in model.parameters() if p is not model[2].weight]
    return [torch.optim.Muon([model[2].weight], 1e-3), torch.optim.AdamW(rest, 1e-3)]


def one_for_each_tensor(model):
    return [torch.optim.SGD([p], 0.05) for p in model.parameters()]


@pytest.mark.parametrize("make", [muon_and_adamw, one_for_each_tensor])
@pytest.mark.parametrize("clears", ["first", "after each"])
def test_several_optimizers_cost_what_one_does_and_keep_the_overlap(make, clears):
    def script(me, make):
        model = mlp()
        optimizers = make(model)
        sync = me.attach(model, optimizers, ratio=20)
        for step in range(20):
            model.zero_grad()
            loss_of(model, me.rank, step).backward()
            for optimizer in optimizers:
                optimizer.step()
                if clears == "after each":
                    optimizer.zero_grad()
            pending = member(sync).rounds.pending
            assert (pending.number, pending.applied, len(pending.sent) > 0) == (step, 0, True)
            assert {type(p) for p in model.parameters()} == {Awaited}
        return sync.stats()

    stats = simulate(2, lambda me: script(me, make))[0]
    alone = simulate(2, lambda me: script(me, lambda m: [torch.optim.AdamW(m.parameters())]))[0]
    assert stats["steps"] == 20
    assert stats["encoded_bytes"] == pytest.approx(alone["encoded_bytes"], rel=0.05)
    assert stats["ratio"] == pytest.approx(20, rel=0.05)


def test_a_pass_that_two_optimizers_skip_counts_once():
    def script(me):
        model, scaler = mlp(), torch.amp.GradScaler("cpu")
        optimizers = muon_and_adamw(model)
        sync = me.attach(model, optimizers, ratio=20, schedule=False)
        for step in range(8):
            for optimizer in optimizers:
                optimizer.zero_grad()
            overflows = me.rank == 1 and step in (3, 6)
            scaler.scale(loss_of(model, me.rank, step) * (1e38 if overflows else 1)).backward()
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
            me.barrier.wait()
        assert (sync.stats()["steps"], member(sync).rounds.last.number) == (8, 7)
        return shared(model)

    agreed(simulate(2, script))


def adversaries(model, optimizers, loss, steps):
    """Each pass gives both halves a gradient, and one of them a step."""
    for step in range(steps):
        for optimizer in optimizers:
            optimizer.zero_grad()
            loss(model, step).backward()
            optimizer.step()


@pytest.mark.parametrize("ratio", [1, 20])
def test_in_a_gan_each_round_has_the_budget_of_the_weights_that_moved(ratio):
    def halves(model):
        return [plain(model[:2]), plain(model[2:])]

    def script(me):
        model = mlp()
        optimizers = halves(model)
        sync = me.attach(model, optimizers, ratio=ratio)
        adversaries(model, optimizers, lambda m, step: loss_of(m, me.rank, step), 10)
        return shared(model), sync.stats()

    weights, stats = zip(*simulate(2, script), strict=True)
    assert stats[0]["steps"] == 20
    assert stats[0]["encoded_bytes"] == pytest.approx(10 * 4 * len(weights[0]) / ratio, rel=0.06)
    if ratio == 1:
        model = mlp()
        adversaries(
            model, halves(model), lambda m, s: (loss_of(m, 0, s) + loss_of(m, 1, s)) / 2, 10
        )
        torch.testing.assert_close(agreed(weights), flat(model))


def two_halves(model):
    return [sgd(model[:2]), sgd(model[2:])]


def test_the_loop_cannot_read_a_weight_while_the_clock_is_ending_a_step(monkeypatch):
    monkeypatch.setattr("thinwire.hooks.clock.SECONDS", 0.01)
    model, ending, accumulate = mlp(), threading.Event(), Replica.accumulate

    def slowly(replica, table):
        if replica.weights[0].data_ptr() == address:
            ending.set()
            time.sleep(0.2)
        return accumulate(replica, table)

    def script(me):
        own = mlp() if me.rank else model
        optimizers = two_halves(own)
        me.attach(own, optimizers, ratio=1)
        fit(own, optimizers[0], me.rank, [0])
        assert ending.wait(20)
        return flat(own)

    address = model[0].weight.data_ptr()
    monkeypatch.setattr(Replica, "accumulate", slowly)
    agreed(simulate(2, script))


@pytest.mark.parametrize("loop", ["a GAN", "one steps every other pass"])
def test_a_rank_that_saves_alone_cannot_deadlock_with_a_paused_step(loop, monkeypatch):
    monkeypatch.setattr("thinwire.hooks.clock.SECONDS", 1000 if loop == "a GAN" else 0.5)

    def script(me):
        model = mlp()
        first, second = optimizers = two_halves(model)
        sync = me.attach(model, optimizers, ratio=20)
        for step in range(3):
            if loop == "a GAN":
                adversaries(model, optimizers, lambda m, _, s=step: loss_of(m, me.rank, s), 1)
            else:
                fit(model, first, me.rank, [step])
                if step % 2:
                    second.step()
            if me.rank == 0:
                model.state_dict()
            me.barrier.wait(20)
        assert member(sync).rounds.last.number + 1 == sync.stats()["steps"]
        return shared(model)

    agreed(simulate(2, script))


@pytest.mark.parametrize("between", ["nothing", "a read"])
def test_an_optimizer_whose_layer_only_some_ranks_use(between):
    def loss(model, rank, step):
        used = between == "a read" or (step + rank) % 3
        return push(model[:2], rank, step) + (push(model[2:], rank, step) if used else 0)

    def script(me):
        model = mlp()
        first, second = optimizers = two_halves(model)
        sync = me.attach(model, optimizers, ratio=1)
        for step in range(1, 8):
            model.zero_grad()
            loss(model, me.rank, step).backward()
            first.step()
            if between == "a read":
                flat(model)
            second.step()
            me.barrier.wait(20)
        assert sync.stats()["steps"] == 7
        return shared(model)

    expected = dense(mlp(), 2, range(1, 8), loss)
    torch.testing.assert_close(agreed(simulate(2, script)), expected)


@pytest.mark.parametrize(
    "how", ["an optimizer each", "by hand", "by hand, then step()", "half by hand"]
)
@pytest.mark.parametrize("ratio", [1, 20])
def test_updates_in_gradient_hooks_make_a_round_for_each_pass(how, ratio):
    def script(me):
        model = mlp()
        hooked = list((model[2:] if how == "half by hand" else model).parameters())
        each = {p: torch.optim.SGD([p], 0.05) for p in model.parameters()}

        def update(p):
            each[p].step() if how == "an optimizer each" else p.data.sub_(p.grad, alpha=0.05)
            p.grad = None

        sync = me.attach(model, list(each.values()), ratio=ratio)
        for p in hooked:
            p.register_post_accumulate_grad_hook(update)
        for step in range(12):
            model.zero_grad()
            loss_of(model, me.rank, step).backward()
            for p in (
                model[0].parameters() if how in ("by hand, then step()", "half by hand") else ()
            ):
                each[p].step()
        assert (sync.stats()["steps"], member(sync).rounds.last.number) == (12, 11)
        assert sync.stats()["encoded_bytes"] == pytest.approx(
            12 * 4 * len(flat(model)) / ratio, rel=0.06
        )
        return shared(model)

    result = agreed(simulate(2, script))
    if ratio == 1:
        torch.testing.assert_close(result, dense(mlp(), 2, 12, optimizer=plain))


@pytest.mark.parametrize("marks_steps", [False, True])
def test_updates_by_hand_after_backward_need_a_step_to_mark_them(marks_steps):
    def script(me):
        model = mlp()
        optimizer = sgd(model, lr=0)
        with me.attach(model, optimizer, ratio=1):
            for step in range(6):
                optimizer.zero_grad()
                loss_of(model, me.rank, step).backward()
                for p in model.parameters():
                    p.data.sub_(p.grad, alpha=0.05)
                if marks_steps:
                    optimizer.step()
        return flat(model)

    if marks_steps:
        torch.testing.assert_close(agreed(simulate(2, script)), dense(mlp(), 2, 6, optimizer=plain))
    else:
        with pytest.raises(thinwire.ThinwireError, match=r"never calls optimizer\.step"):
            simulate(2, script)


def test_the_step_that_makes_an_optimizers_state_is_none():
    def script(me):
        model = mlp()
        optimizer = sgd(model)
        sync = me.attach(model, optimizer, ratio=1, schedule=False)
        if me.rank == 0:
            get_state_dict(model, optimizer)
        me.barrier.wait()
        fit(model, optimizer, me.rank, 3)
        assert sync.stats()["steps"] == 3
        return shared(model)

    torch.testing.assert_close(agreed(simulate(2, script)), dense(mlp(), 2, 3))


@pytest.mark.parametrize("unfreezers", [(1,), (0, 1)])
@pytest.mark.parametrize("schedule", [True, False])
def test_unfreezing_cannot_deadlock_with_the_loops_own_collective(unfreezers, schedule):
    def script(me):
        model = mlp(width=8)
        model[0].requires_grad_(False)
        optimizer = plain(model)
        sync = me.attach(model, optimizer, ratio=5, schedule=schedule)
        for step in range(8):
            model[0].requires_grad_(step >= 3 and me.rank in unfreezers)
            fit(model, optimizer, me.rank, [step])
            if me.rank == 0:
                model.state_dict()
            me.barrier.wait(20)
        during = shared(model)
        sync.finish()
        return torch.stack([during, flat(model)])

    assert not torch.equal(agreed(simulate(2, script))[1][:128], flat(mlp(width=8))[:128])


class Shared(torch.optim.SGD):
    """Each rank steps every other tensor, and sends it to the rest."""

    def step(self):
        parameters = self.param_groups[0]["params"]
        for number, p in enumerate(parameters):
            if number % 2 == dist.get_rank():
                self.state[p]["last"] = p.grad.clone()
                p.data.sub_(p.grad, alpha=0.05)
            dist.broadcast(p.data, number % 2)


def sharded(rank):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer

    dist.init_process_group("gloo")
    model = mlp()
    zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
    split = fully_shard(mlp(), mesh=dist.init_device_mesh("cpu", (2,)))
    for pair, named in [
        ((model, zero), "ZeroRedundancy"),
        ((split, sgd(split)), "0.weight is sharded"),
    ]:
        with pytest.raises(thinwire.InputError, match=f"{named}.*Give every rank the whole"):
            thinwire.attach(*pair)
    optimizer = Shared(model.parameters())
    with (
        pytest.raises(thinwire.ThinwireError, match="Shared shares its step"),
        thinwire.attach(model, optimizer),
    ):
        fit(model, optimizer, rank, 2)


def test_sharding_is_refused_with_what_to_do():
    succeeded(spawn(2, sharded))


def test_a_step_in_a_cuda_graph_is_refused(monkeypatch):
    def script(me):
        model = mlp()
        optimizer = sgd(model)
        with me.attach(model, optimizer):
            me.barrier.wait()
            monkeypatch.setattr("torch.cuda.is_initialized", lambda: True)
            monkeypatch.setattr("torch.cuda.is_current_stream_capturing", lambda: True)
            with pytest.raises(thinwire.InputError, match="step outside the graph"):
                fit(model, optimizer, me.rank, 1)

    simulate(2, script)


def test_a_lone_process_counts_passes_too():
    model = mlp()
    optimizers = one_for_each_tensor(model)
    with thinwire.attach(model, optimizers) as sync:
        adversaries(model, optimizers[:1], lambda m, step: loss_of(m, 0, step), 2)
        for step in range(3):
            model.zero_grad()
            loss_of(model, 0, step).backward()
            for optimizer in optimizers:
                optimizer.step()
        fit(twin := copy.deepcopy(model), sgd(twin), 0, 2)
    assert sync.stats()["steps"] == 5
    assert {type(p) for p in model.parameters()} == {nn.Parameter}
