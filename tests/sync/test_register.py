"""`register`, in real processes, beside plain DDP."""

import io
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import thinwire
from tests.loops import agreed, dense, fit, flat, loss_of, mlp, noise, push, seeded, sgd
from tests.processes import spawn, succeeded


class Mixed(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.table = nn.Embedding(20, 36, sparse=sparse)
        self.conv = nn.Conv2d(4, 3, 2).to(memory_format=torch.channels_last)
        self.heads = nn.ModuleList([nn.Linear(12, 300), nn.Linear(12, 300)])

    def forward(self, rows, second):
        features = self.conv(self.table(rows).view(-1, 4, 3, 3)).flatten(1)
        return self.heads[0](features).square().mean() + (
            self.heads[1](features).square().mean() if second else 0
        )


def awkward(rank):
    """Rebuilt buckets, no_sync, an infinite step, and unused or sparse weights, or `join`."""
    dist.init_process_group("gloo")

    def run(hooked, sparse):
        model, scaler = seeded(lambda: Mixed(sparse)), torch.amp.GradScaler("cpu")
        ddp = DistributedDataParallel(model, bucket_cap_mb=0.005, find_unused_parameters=not sparse)
        sync, optimizer = hooked and thinwire.register(ddp, ratio=1), sgd(model)
        with ddp.join(enable=not sparse):
            for step in range(8 if sparse or rank else 6):
                optimizer.zero_grad()
                for part in range(2):
                    with nullcontext() if part else ddp.no_sync():
                        rows = torch.tensor([rank, 2 + step + part])
                        loss = ddp(rows, second=sparse or step < 2 or (step < 4 and rank == 0))
                        scaler.scale(loss * (1e38 if (rank, step) == (1, 3) else 1)).backward()
                scaler.step(optimizer)
                scaler.update()
        assert scaler.get_scale() == 2.0**15
        if hooked:
            assert sync.stats()["steps"] == 8
            sync.finish()
        return flat(model)

    return torch.stack(
        [run(hooked, sparse) for sparse in (False, True) for hooked in (False, True)]
    )


def test_lossless_rounds_match_ddp_through_its_awkward_cases():
    results = agreed(succeeded(spawn(2, awkward)))
    torch.testing.assert_close(results[1::2], results[::2])


def compressed(rank, options):
    dist.init_process_group("gloo")

    def start():
        ddp = DistributedDataParallel(mlp(width=200), bucket_cap_mb=0.02)
        return ddp, sgd(ddp), thinwire.register(ddp, ratio=10, **options)

    ddp, optimizer, sync = start()
    fit(ddp, optimizer, rank, 20)
    torch.save([part.state_dict() for part in (ddp, optimizer, sync)], file := io.BytesIO())
    fit(ddp, optimizer, rank, range(20, 40))
    stats, straight = sync.stats(), flat(ddp)
    sync.finish()
    assert stats["ratio"] == pytest.approx(10, rel=0.05)
    assert stats["encoded_bytes"] / 2 < stats["bytes_sent"] < 2 * stats["encoded_bytes"]
    assert stats["layers"]["2.weight"]["threshold"] > 0
    assert loss_of(ddp.module, 9, 99) < 0.3 * loss_of(mlp(width=200), 9, 99)
    fit(ddp, optimizer, rank, 1)  # Plain DDP again.
    after = flat(ddp)

    parts = start()
    for part, state in zip(parts, torch.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(state)
    fit(*parts[:2], rank, range(20, 40))
    parts[2].finish()
    assert torch.equal(flat(parts[0]), straight)
    return after


@pytest.mark.parametrize("options", [{}, {"rule": "paper"}, {"pattern": "merge"}], ids=str)
def test_compressed_gradients_learn_and_resume_exactly(options):
    agreed(succeeded(spawn(2, compressed, options)))


class Pushed(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleList(nn.ParameterList([noise(500)]) for _ in range(2))

    def forward(self, rank, step):
        return push(self if step < 3 else self.parts[0], rank, step)


def conserved(rank):
    dist.init_process_group("gloo")
    model = Pushed()
    ddp = DistributedDataParallel(model, find_unused_parameters=True)
    with thinwire.register(ddp, ratio=20) as sync:
        fit(ddp, sgd(ddp, 1.0, 0), rank, 8, lambda ddp, *args: ddp(*args))
        owed = torch.cat([entry["residual"] for entry in sync.state_dict()["tensors"].values()])
    dist.all_reduce(owed)
    return flat(model) - owed / 2


def test_no_gradient_is_lost_when_a_weight_falls_out_of_use():
    model = Pushed()
    expected = dense(model, 2, 8, lambda m, *args: m(*args), lambda m: sgd(m, 1.0, 0))
    torch.testing.assert_close(agreed(succeeded(spawn(2, conserved))), expected)


def test_a_plain_model_is_refused():
    with pytest.raises(thinwire.InputError, match="DistributedDataParallel"):
        thinwire.register(mlp())
