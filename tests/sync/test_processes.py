"""Real processes, over ZeroMQ on loopback."""

import os
import signal
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import thinwire
from tests.loops import agreed, dense, fit, flat, loss_of, mlp, sgd
from tests.processes import spawn, succeeded


def beside_ddp(rank):
    dist.init_process_group("gloo")
    reference, reduced = DistributedDataParallel(mlp(seed=rank)), []
    fit(reference, sgd(reference), rank, 20)

    model = mlp(seed=rank)
    optimizer = sgd(model)
    with thinwire.attach(model, optimizer, ratio=1):
        fit(model, optimizer, rank, 20)

    wrapped = DistributedDataParallel(mlp())
    wrapped.register_comm_hook(None, lambda state, bucket: reduced.append(bucket))
    optimizer = sgd(wrapped)
    with thinwire.attach(wrapped, optimizer, ratio=1) as sync:
        for step in range(20):
            optimizer.zero_grad()
            for part in range(4):
                with wrapped.no_sync() if step % 2 and part < 3 else nullcontext():
                    (loss_of(wrapped, rank, step) / 4).backward()
            optimizer.step()
    assert (sync.stats()["steps"], reduced) == (20, [])
    return torch.stack([flat(reference), flat(model), flat(wrapped)])


def test_lossless_training_is_plain_ddp():
    reference, *ours = agreed(succeeded(spawn(3, beside_ddp)))
    for result in ours:
        torch.testing.assert_close(result, reference, atol=1e-5, rtol=0)


def with_scaler(rank, schedule):
    dist.init_process_group("gloo")
    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    optimizer = sgd(model)
    with thinwire.attach(model, optimizer, ratio=20, schedule=schedule, stall_timeout=30) as sync:
        for step in range(12):
            optimizer.zero_grad()
            loss = loss_of(model, rank, step)
            scaler.scale(loss * (1e38 if rank == 1 and step in (3, 7, 8) else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            dist.all_reduce(loss.detach())
        assert sync.stats()["steps"] == 12
        assert scaler.get_scale() == 2.0 ** (13 if rank else 16)
        assert all(e["residual"].isfinite().all() for e in sync.state_dict()["tensors"].values())
    return flat(model)


@pytest.mark.parametrize("schedule", [True, False])
def test_a_step_that_the_scaler_skips_on_one_rank(schedule):
    agreed(succeeded(spawn(2, with_scaler, schedule)))


def compiled(rank, when):
    model = mlp()
    fast, optimizer = torch.compile(model, backend="aot_eager"), sgd(model)
    if when == "before":
        loss_of(fast, rank, 0)
    with thinwire.attach(fast, optimizer, ratio=1):
        fit(model if when == "later" else fast, optimizer, rank, 6)
        fit(fast, optimizer, rank, range(6, 12))
    return flat(model)


@pytest.mark.parametrize("when", ["before", "first", "later"])
def test_compiled_models(when):
    torch.testing.assert_close(agreed(succeeded(spawn(2, compiled, when))), dense(mlp(), 2, 12))


def unfinished(rank, steps):
    model = mlp()
    optimizer = sgd(model)
    thinwire.attach(model, optimizer, ratio=20, timeout=1000)
    fit(model, optimizer, rank, steps[rank])
    return model.state_dict()["0.weight"] if rank < 2 else None


def test_a_script_that_never_finishes_still_ends():
    agreed(succeeded(spawn(3, unfinished, (5, 5, 5)))[:2])
    errors = spawn(3, unfinished, (9, 9, 5))[:2]
    assert all(error.rank == 2 and "without finish()" in str(error) for error in errors)


def struck(rank, blow):
    model = mlp()
    optimizer = sgd(model)
    thinwire.attach(model, optimizer, ratio=20, timeout=3)
    fit(model, optimizer, rank, 3)
    if rank == 0:
        if blow == signal.SIGSTOP:
            subprocess.Popen(["sh", "-c", f"sleep 5; kill -KILL {os.getpid()}"])
        os.kill(os.getpid(), blow)
    fit(model, optimizer, rank, 5)


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_a_killed_or_paused_rank_is_named(blow):
    assert [error and error.rank for error in spawn(3, struck, blow)] == [None, 0, 0]


def joins(rank, timeout=60):
    model = mlp()
    thinwire.attach(model, sgd(model), timeout=timeout).finish()


@pytest.mark.parametrize(("key", "says"), [("b" * 64, "has the wrong key"), ("", "has no key")])
def test_a_rank_without_the_key_is_told_so(key, says):
    errors = spawn(3, joins, env=lambda rank: {"THINWIRE_KEY": key if rank == 2 else "a" * 64})
    assert all(f"rank 2 {says}" in str(error) for error in errors)


@pytest.mark.parametrize(
    ("env", "says"),
    [
        ({}, "rank 1 did not join"),
        ({"RANK": "1"}, "rank 0 did not answer"),
        ({"RANK": "two"}, "RANK must be a number"),
        ({"MASTER_ADDR": ""}, "MASTER_ADDR is not set"),
        ({"THINWIRE_KEY": "secret"}, "64 hex digits"),
    ],
)
def test_a_rank_of_several_never_trains_alone(env, says):
    (error,) = spawn(1, joins, 0.2, env=lambda _: {"WORLD_SIZE": "2"} | env)
    assert isinstance(error, thinwire.ThinwireError)
    assert says in str(error)


UNLIKE = """
import os, sys
if os.environ["RANK"] == "1":
    os.environ.update(ATEN_CPU_CAPABILITY="default", NUMBA_CPU_NAME="generic")
import torch, thinwire
from tests.loops import fit, mlp, sgd
model = mlp()
optimizer = torch.optim.AdamW(model.parameters())
for options in {"ratio": 3}, {"ratio": 50, "pattern": "merge"}:
    with thinwire.attach(model, optimizer, **options) as sync:
        fit(model, optimizer, sync.rank, 20)
        torch.save(model.state_dict(), f"{sys.argv[1]}/{options['ratio']}-{sync.rank}.pt")
"""


def test_unlike_processors_agree_under_torchrun(tmp_path, request):
    (script := tmp_path / "unlike.py").write_text(UNLIKE)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    env = os.environ | {"PYTHONPATH": str(request.config.rootpath)}
    subprocess.run([*command, "--local-addr", "127.0.0.1", script, tmp_path], check=True, env=env)
    for ratio in (3, 50):
        ours, theirs = (torch.load(tmp_path / f"{ratio}-{rank}.pt") for rank in (0, 1))
        torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def compiled_whole(rank):
    """The model without a break in its graph, and the optimizer's step too."""
    model = mlp()
    with thinwire.attach(model, optimizer := sgd(model), ratio=1) as sync:
        fast = torch.compile(model, backend="eager", fullgraph=True)
        step = torch.compile(optimizer.step, backend="eager")
        for number in range(4):
            optimizer.zero_grad()
            loss_of(fast, rank, number).backward()
            step()
            model.state_dict()
        assert sync.stats()["steps"] == 4
    return flat(model)


def test_a_whole_graph_and_a_compiled_step():
    torch.testing.assert_close(agreed(succeeded(spawn(2, compiled_whole))), dense(mlp(), 2, 4))
