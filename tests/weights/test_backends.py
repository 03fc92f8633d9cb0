"""Which back end a tensor gets, what each costs, and whole jobs on a mix of them."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.weights.conftest import needs_gpu, paged
from tests.weights.devices import Counting, interpreted
from tests.weights.job import assert_ranks_agree, steps
from thinwire.compress import wire
from thinwire.compress.entries import Blocks
from thinwire.weights import backends
from thinwire.weights.backends import cuda, fused, passes_for, staging
from thinwire.weights.backends.cuda import TritonPasses
from thinwire.weights.backends.fused import FusedPasses
from thinwire.weights.backends.paged import TorchPasses

CPU = torch.device("cpu")


def kinds(passes):
    return [(type(member.passes), member.tensors.tolist()) for member in passes._members]


def test_an_odd_tensor_leaves_the_others_on_the_fused_passes():
    plain = [torch.zeros(2, 3), torch.zeros(2, 3, 4, 5).movedim(-1, 1)]
    assert isinstance(passes_for(plain), FusedPasses)
    odd = [torch.zeros(2, 3).t(), torch.zeros(2).bfloat16(), torch.zeros(2).double()]
    expected = [(FusedPasses, [0, 4]), (TorchPasses, [1]), (FusedPasses, [2]), (TorchPasses, [3])]
    assert kinds(passes_for([plain[0], *odd, plain[1]])) == expected


def test_float64_beside_float32_keeps_its_precision_in_a_lossless_round():
    weights = [torch.zeros(3), torch.zeros(2, dtype=torch.float64)]
    passes, blocks = passes_for(weights), Blocks.whole([3, 2])
    assert passes.dense_dtype(blocks[np.array([0])]) == np.float32
    torch._foreach_add_(weights, 1 + 1e-12)
    passes.accumulate(np.float32([[1, 0, 0, 0]] * 2))
    message, values = wire.dense_message(5, passes.dense_dtype(blocks))
    for write in passes.drain(blocks, values):
        write()
    for write in passes.add([(wire.decode(message, blocks), 0.5)], blocks, shared=True):
        write()
    assert [w.tolist() for w in weights] == [[0.5] * 3, [(1 + 1e-12) / 2] * 2]


def test_no_result_depends_on_the_number_of_threads():
    results = []
    for threads in (1, 3):
        weights = [torch.zeros(150_001), torch.zeros(40, 50, 7, 7).movedim(-1, 1)]
        passes, blocks = passes_for(weights), Blocks.whole([w.numel() for w in weights])
        torch.set_num_threads(threads)
        try:
            list(steps(passes, weights, 2, ratio=10))
            for write in passes.drain(blocks, out := np.empty(blocks.size, np.float32)):
                write()
        finally:
            torch.set_num_threads(1)
        arrays = out, passes.residual.moments, *(w.numpy() for w in weights)
        results.append([passes.persistence, passes.checksum(), *(a.tobytes() for a in arrays)])
    assert results[0] == results[1]


def test_a_step_needs_no_kernel_that_has_not_been_warmed_up():
    weights = [torch.zeros(4, 5, 6, 7, dtype=torch.bfloat16).movedim(-1, 1), torch.zeros(999)]
    passes = passes_for(weights)
    kernels = fused._visit, fused._accumulate, fused._add_entries, fused._add_dense
    warm = [len(kernel.signatures) for kernel in kernels]
    list(steps(passes, weights, 1))
    assert min(warm) >= 2 and [len(kernel.signatures) for kernel in kernels] == warm


@pytest.mark.parametrize(("tensors", "ranks"), [(1, 2), (6, 9)])
def test_a_step_on_cuda_is_ten_launches_and_copies_and_two_waits(tensors, ranks):
    types = [torch.float32, torch.bfloat16, torch.float16] * 2
    weights = [torch.zeros(6000 // tensors, dtype=dtype) for dtype in types[:tensors]]
    with interpreted() as counts:
        run = steps(TritonPasses(weights), weights, 3, ranks)
        for _ in range(5):
            next(run)
        counts.clear()
        with Counting(everywhere=True) as mode:
            next(run)
    assert counts == {"kernels": 4, "waits": 2}
    assert (
        mode.counts["operations"] == 4 + 2 + 1
    )  # Copies there and back, and the optimizer's step.


def test_only_the_wait_for_earlier_work_counts_as_queued(monkeypatch):
    now, link = [0.0], staging.Staging(CPU)
    event = SimpleNamespace(synchronize=lambda: now.append(0.25), elapsed_time=lambda end: 50.0)
    monkeypatch.setattr(staging, "time", SimpleNamespace(perf_counter=lambda: now[-1]))
    monkeypatch.setattr(link, "_event", lambda: event)
    link.download(*link.upload(np.zeros(3)))
    assert link.queued_seconds == pytest.approx(0.2)


def test_triton_is_used_only_where_it_gives_the_right_results(monkeypatch, caplog):
    monkeypatch.setattr(backends, "_rehearse", backends._rehearse.__wrapped__)
    with interpreted():
        assert backends._triton_works.__wrapped__(CPU)
        monkeypatch.setitem(cuda._KINDS, torch.float16, cuda._KINDS[torch.bfloat16])
        assert not backends._triton_works.__wrapped__(CPU)
    assert "float16 are not those of the CPU" in caplog.text


@pytest.mark.parametrize(("dtype", "ratio"), [(torch.bfloat16, 20), (torch.float32, 1)], ids=str)
def test_numba_triton_and_torch_hold_the_same_shared_weights_in_one_run(dtype, ratio):
    ranks = [(FusedPasses, CPU), (TritonPasses, CPU), (paged, CPU)]
    with interpreted():
        assert_ranks_agree(ranks, dtype, length=3, ratio=ratio)


def run_module(request, *arguments):
    command = [sys.executable, "-m", *arguments]
    run = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout.splitlines()


def test_whole_jobs_run_on_a_pretend_device(request):
    assert run_module(request, "tests.weights.job") == ["agreed", "the same work"]


def test_the_kernels_compile_once_each_and_round_as_the_cpu_does(request):
    targets = "75", "87", "90"
    expected = [f"sm_{target}: 8 kernels, 0 inexact instructions" for target in targets]
    assert run_module(request, "tests.weights.compile_for", *targets) == expected


@needs_gpu
def test_a_gpu_gets_triton_for_all_that_it_can_take():
    weights = [torch.zeros(9, dtype=dtype, device="cuda") for dtype in (torch.float32, torch.half)]
    assert isinstance(passes_for(weights), TritonPasses)
    mixed = passes_for([*weights, weights[0].double(), weights[0].cpu()])
    assert kinds(mixed) == [(TritonPasses, [0, 1]), (TorchPasses, [2]), (FusedPasses, [3])]


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("ratio", "rule"), [(1, "entropy"), (20, "entropy"), (20, "paper")])
def test_a_gpu_and_a_cpu_hold_the_same_shared_weights_in_one_run(dtype, ratio, rule):
    gpu = torch.device("cuda", 0)
    ranks = [(TritonPasses, gpu), (FusedPasses, CPU), (paged, gpu)]
    assert_ranks_agree(ranks, dtype, length=20, ratio=ratio, rule=rule)


@needs_gpu
def test_a_large_model_on_a_gpu_has_no_races():
    """Many programs run at once, and several ranks' entries land on the same weights."""
    results = []
    for device in ("cuda", "cpu"):
        weights = [torch.zeros(size, device=device) for size in (5_000_001, 77, 300_000)]
        passes = passes_for(weights)
        list(steps(passes, weights, 4, ranks=5, floor=2.0))
        results.append([passes.checksum(), *(e.cpu().numpy().tobytes() for e in passes.e)])
    assert results[0] == results[1]


@needs_gpu
def test_a_gpu_reports_the_wait_for_work_that_was_queued_before():
    passes, square = passes_for([torch.zeros(9, device="cuda")]), torch.zeros(4096, 4096).cuda()
    passes.edited()
    idle = passes.queued_seconds
    for _ in range(200):
        square @ square
    passes.edited()
    assert passes.queued_seconds > idle
