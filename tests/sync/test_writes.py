"""What the loop writes is what it reads back, saves and scores."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import thinwire
from tests.loops import (
    SlowNetwork,
    agreed,
    dense,
    fit,
    flat,
    member,
    mlp,
    noise,
    push,
    seeded,
    sgd,
    shared,
)
from thinwire.lab.simulate import simulate


def by_copy(model, values):
    for p, value in zip(model.parameters(), values, strict=True):
        p.data.copy_(value)


def by_load(model, values):
    model.load_state_dict(dict(zip(model.state_dict(), values, strict=True)))


def into_state(model, values):
    for tensor, value in zip(model.state_dict().values(), values, strict=True):
        tensor.copy_(value)


def by_assignment(model, values):
    for p, value in zip(model.parameters(), values, strict=True):
        p.data = value.clone()


WAYS = by_copy, by_load, into_state, by_assignment


def other(seed=7):
    return [p.detach() for p in mlp(seed).parameters()]


def undisturbed(ratio, steps=12):
    def script(me):
        model = mlp()
        optimizer = sgd(model)
        with me.attach(model, optimizer, ratio=ratio):
            fit(model, optimizer, me.rank, steps)
        return flat(model)

    return agreed(simulate(2, script))


@pytest.mark.parametrize("put", WAYS)
@pytest.mark.parametrize("kept_from", ["parameters", "state"])
def test_a_swap_is_saved_and_scored_and_a_swap_back_changes_nothing(put, kept_from):
    def script(me):
        model = mlp()
        optimizer = sgd(model)
        with me.attach(model, optimizer, ratio=100) as sync:
            fit(model, optimizer, me.rank, 6)
            if me.rank == 0:
                source = (
                    model.parameters() if kept_from == "parameters" else model.state_dict().values()
                )
                kept = [tensor.detach().clone() for tensor in source]
                put(model, other())
                assert torch.equal(flat(model), flat(mlp(7)))
                assert torch.equal(shared(model), flat(mlp(7)))
                with sync.shared():
                    assert torch.equal(flat(model), flat(mlp(7)))
                sync.state_dict()
                put(model, kept)
            fit(model, optimizer, me.rank, range(6, 12))
        return flat(model)

    result, expected = agreed(simulate(2, script)), undisturbed(100)
    assert torch.equal(result, expected)


@pytest.mark.parametrize("put", WAYS)
def test_what_all_ranks_write_alike_is_shared_at_once(put):
    def script(me):
        model = mlp()
        optimizer = sgd(model)
        sync = me.attach(model, optimizer, ratio=300)
        fit(model, optimizer, me.rank, 4)
        put(model, other())
        fit(model, sgd(model, lr=0), me.rank, 1)
        assert sync.stats()["ratio"] > 250
        return shared(model)

    assert torch.equal(agreed(simulate(3, script)), flat(mlp(7)))


@pytest.mark.parametrize("put", [by_copy, by_load])
def test_ranks_own_averages_are_mixed(put):
    def own(rank):
        return [p + 0.01 * noise(*p.shape, rank=rank) for p in other()]

    def script(me):
        model = mlp()
        optimizer = sgd(model, lr=0)
        with me.attach(model, optimizer, ratio=30):
            put(model, own(me.rank))
            fit(model, optimizer, me.rank, 1)
            assert (flat(model) - flat(mlp(7))).norm() < 0.3 * flat(mlp(7)).norm()
            during = shared(model)
        return torch.stack([during, flat(model)])

    expected = torch.cat([(a + b).view(-1) / 2 for a, b in zip(own(0), own(1), strict=True)])
    torch.testing.assert_close(agreed(simulate(2, script))[1], expected, atol=1e-3, rtol=0)


def test_a_small_write_after_scoring_keeps_the_rest_of_the_residual():
    def script(me):
        model = mlp()
        with me.attach(model, optimizer := sgd(model), ratio=100):
            fit(model, optimizer, me.rank, 6, push)
            model.state_dict()["2.weight"][0] = 0
            fit(model, optimizer, me.rank, range(6, 8), push)
        return model[2].weight.detach()[1:]

    expected = dense(mlp(), 2, 8, push)[17 * 96 :][: 96 * 96].view(96, 96)[1:]
    torch.testing.assert_close(agreed(simulate(2, script)), expected, atol=0.01, rtol=0)


def test_unrelated_loads_are_an_error():
    def script(me):
        model = mlp()
        optimizer = sgd(model)
        with me.attach(model, optimizer, ratio=30):
            by_load(model, other(1 + me.rank))
            fit(model, optimizer, me.rank, 2)

    with pytest.raises(thinwire.ThinwireError, match="load the same on every rank"):
        simulate(2, script)


def test_writing_through_a_state_dict_in_every_step_keeps_the_residual():
    def script(me):
        model = mlp()
        optimizer = sgd(model, momentum=0)
        with me.attach(model, optimizer, ratio=100):
            for step in range(20):
                fit(model, optimizer, me.rank, [step], push)
                for tensor in model.state_dict().values():
                    tensor.add_(0.01)
        return flat(model)

    expected = dense(mlp(), 2, 20, push, lambda model: sgd(model, momentum=0)) + 0.2
    assert (agreed(simulate(2, script)) - expected).norm() < 0.3 * (expected - flat(mlp())).norm()


@pytest.mark.parametrize("put", WAYS)
@pytest.mark.parametrize("writer", [0, 1])
def test_what_one_rank_writes_before_finish_is_final(put, writer):
    def script(me):
        model = mlp()
        optimizer = sgd(model)
        with me.attach(model, optimizer, ratio=50):
            fit(model, optimizer, me.rank, 4)
            if me.rank == writer:
                put(model, other())
        return flat(model)

    assert torch.equal(agreed(simulate(2, script)), flat(mlp(7)))


def test_pruning_just_before_finish_keeps_its_sparsity():
    def script(me):
        model = mlp()
        optimizer = sgd(model)
        with me.attach(model, optimizer, ratio=50):
            fit(model, optimizer, me.rank, 5, push)
            prune.remove(prune.l1_unstructured(model[2], "weight", 0.5), "weight")
        return model[2].weight.detach()

    assert (agreed(simulate(2, script)) == 0).float().mean() == 0.5


@pytest.mark.parametrize("kept", ["data", "state", "state from before attach"])
def test_a_kept_alias_reads_each_step_as_under_ddp(kept):
    def script(me):
        model = mlp()
        optimizer = sgd(model)
        early = model.state_dict() if kept == "state from before attach" else None
        me.attach(model, optimizer, ratio=1)
        aliases = (
            [p.data for p in model.parameters()]
            if kept == "data"
            else (early or model.state_dict()).values()
        )
        seen = []
        for step in range(4):
            fit(model, optimizer, me.rank, [step])
            # A state dict that lies about in a variable costs no overlap.
            assert (member(me.syncs[0]).rounds.pending is not None) == (kept == "state")
            seen.append(torch.cat([alias.reshape(-1) for alias in aliases]))
        return torch.stack(seen)

    expected = torch.stack([dense(mlp(), 2, steps) for steps in range(1, 5)])
    torch.testing.assert_close(
        agreed(simulate(2, script, SlowNetwork(delay=0.01).listen)), expected
    )


def test_a_kept_state_dict_stays_the_shared_weights_and_changes_nothing():
    def script(me):
        model = mlp()
        optimizer = sgd(model)
        with me.attach(model, optimizer, ratio=100):
            fit(model, optimizer, me.rank, 6)
            state = model.state_dict()
            model(noise(2, 16)).sum()  # A pass that could train.
            first = state["2.weight"].clone()
            twin = copy.deepcopy(model)
            fit(model, optimizer, me.rank, range(6, 12))
            second = state["2.weight"].clone()
            assert torch.equal(second, model.state_dict()["2.weight"])
        assert {type(t) for t in [*state.values(), *twin.parameters()]} == {
            torch.Tensor,
            nn.Parameter,
        }
        return torch.cat([first.view(-1), second.view(-1)]), flat(model)

    during, final = zip(*simulate(2, script), strict=True)
    agreed(during)
    assert torch.equal(agreed(final), undisturbed(100))


def test_the_model_that_is_scored_is_the_one_that_is_saved():
    def script(me):
        model = mlp()
        with me.attach(model, optimizer := sgd(model), ratio=100):
            fit(model, optimizer, me.rank, 6)
            with torch.no_grad():
                score = model.eval()(noise(5, 16))
            (saved := mlp()).load_state_dict(model.state_dict())
            assert torch.equal(saved(noise(5, 16)), score)
            fit(model.train(), optimizer, me.rank, range(6, 12))
        return flat(model)

    assert torch.equal(agreed(simulate(2, script)), undisturbed(100))


def test_a_write_that_is_undone_up_to_rounding_is_none():
    def script(me):
        model = mlp()
        optimizer = sgd(model)
        sync = me.attach(model, optimizer, ratio=100)
        for step in range(5):
            for p in model.parameters():
                change = 0.01 * noise(*p.shape, rank=me.rank, step=step)
                p.data.add_(change).sub_(change)
            fit(model, optimizer, me.rank, [step])
        return [entry["edits"] for entry in sync.state_dict()["tensors"].values()]

    assert simulate(2, script) == [[0] * 6] * 2


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


@pytest.mark.parametrize("rename", ["prune", "parametrize"])
def test_a_state_has_the_names_that_the_model_has_now(rename):
    def change(layer):
        if rename == "prune":
            prune.custom_from_mask(layer, "weight", noise(96, 96) > 0)
        else:
            parametrize.register_parametrization(layer, "weight", Doubled())

    def script(me):
        model = mlp()
        optimizer = sgd(model, momentum=0)
        with me.attach(model, optimizer, ratio=30) as sync:
            fit(model, optimizer, me.rank, 3)
            change(model[2])
            fit(model, optimizer, me.rank, 3)
            saved = copy.deepcopy(model.state_dict()), sync.state_dict()
        again = mlp()
        change(again[2])
        with me.attach(again, sgd(again), ratio=30) as sync:
            again.load_state_dict(saved[0])
            sync.load_state_dict(saved[1])
        torch.testing.assert_close(again.state_dict(), model.state_dict(), atol=1e-4, rtol=0)
        return flat(again)

    agreed(simulate(2, script))


def assigned(model):
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)


@pytest.mark.parametrize(
    "move",
    [
        lambda model: model.double().float(),
        lambda model: nn.utils.vector_to_parameters(flat(model), model.parameters()),
        assigned,
    ],
    ids=["cast and back", "one vector", "new parameters"],
)
def test_new_storage_is_followed(move):
    def plain(model):
        return sgd(model, momentum=0)

    def script(me):
        model = mlp()
        with me.attach(model, optimizer := plain(model), ratio=1):
            fit(model, optimizer, me.rank, 3)
            move(model)
            fit(model, plain(model), me.rank, range(3, 6))
            during = shared(model)
        return torch.stack([during, flat(model)])

    for result in agreed(simulate(2, script)):
        torch.testing.assert_close(result, dense(mlp(), 2, 6, optimizer=plain))


@pytest.mark.parametrize("outputs", [4, 9])
def test_a_layer_that_takes_anothers_place_starts_from_rank_0s_values(outputs):
    def script(me):
        model = mlp()
        with me.attach(model, optimizer := sgd(model), ratio=20) as sync:
            fit(model, optimizer, me.rank, 3, push)
            model[4] = seeded(lambda: nn.Linear(96, outputs), seed=1 + me.rank)
            fit(model, sgd(model, lr=1e-3), me.rank, 3, push)
            during = shared(model)
            sync.load_state_dict(sync.state_dict())
        assert (flat(model[4]) - flat(seeded(lambda: nn.Linear(96, outputs), 1))).abs().max() < 0.02
        return torch.stack([during, flat(model)])

    agreed(simulate(2, script))


def test_another_shape_is_an_error():
    def script(me):
        model = mlp()
        optimizer = sgd(model)
        with me.attach(model, optimizer):
            model[4].bias.data = torch.zeros(1)
            fit(model, optimizer, me.rank, 1)

    with pytest.raises(thinwire.ThinwireError, match=r"4\.bias has changed its shape"):
        simulate(2, script)


def sent_in_finish(workers, change):
    def script(me):
        model = mlp(width=200)
        model[2].requires_grad_(change == "clamp")
        optimizer = sgd(model)
        sync = me.attach(model, optimizer, ratio=1 if change != "clamp" else 100)
        for step in range(4):
            fit(model, optimizer, me.rank, [step], push)
            delta = 0.01 * noise(200, 200, rank=me.rank, step=step)
            if change == "clamp":
                for p in model.parameters():
                    p.data.clamp_(-0.04, 0.04)
            elif change == "merge and unmerge":
                model[2].weight.data.add_(delta).sub_(delta)
            else:
                model[2].weight.data[0, 0] += me.rank
        model.state_dict()
        me.barrier.wait()
        before = sync.stats()["bytes_sent"]
        sync.finish()
        return sync.stats()["bytes_sent"] - before, flat(model)

    return zip(*simulate(workers, script), strict=True)


def test_finish_sends_no_more_than_a_ring_for_clamped_weights():
    sent, weights = sent_in_finish(6, "clamp")
    assert agreed(weights).abs().max() <= 0.04
    assert max(sent) < 1.05 * 2 * 5 / 6 * 4 * len(weights[0])


def test_finish_sends_a_frozen_tensor_only_if_it_has_changed_by_more_than_rounding():
    assert max(next(sent_in_finish(2, "merge and unmerge"))) < 2000
    assert agreed(list(sent_in_finish(2, "one weight"))[1]).max() > 3
