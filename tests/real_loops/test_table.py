"""Loops that people really write, on two processes, beside the same loops under DDP."""

import traceback
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist

from tests.processes import spawn, succeeded
from tests.real_loops import models, stepping, writing
from tests.real_loops.running import Loop

LOOPS = {
    name: loop
    for module in (stepping, writing, models)
    for name, loop in vars(module).items()
    if isinstance(loop, type) and issubclass(loop, Loop) and loop is not Loop
}

pytestmark = [pytest.mark.parametrize("name", LOOPS), pytest.mark.timeout(600)]


def run_all(rank, names, folder):
    dist.init_process_group("gloo")
    reports = {}
    for name in names:
        try:
            reports[name] = runs = {"ddp": LOOPS[name].run(None, f"{folder}/{name}")}
            for ratio in 1, 100:
                runs[ratio] = LOOPS[name].run(ratio, f"{folder}/{name}-{ratio}")
                dist.barrier()
                runs[ratio, "resumed"] = LOOPS[name].run(ratio, f"{folder}/{name}-{ratio}", True)
        except Exception:
            reports[name] = traceback.format_exc()
    dist.destroy_process_group()
    return reports


@pytest.fixture(scope="module")
def reports(request, tmp_path_factory):
    """Of the loops that were selected, from one launch: importing their libraries takes seconds."""
    items = (item for item in request.session.items if item.module is request.module)
    names = dict.fromkeys(item.callspec.params["name"] for item in items)
    names = [name for name in names if all(map(find_spec, LOOPS[name].needs))]
    folder = tmp_path_factory.mktemp("loops")

    def env(rank):
        return {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": "2", "HF_HUB_OFFLINE": "1"}

    return succeeded(spawn(2, run_all, names, folder, env=env, seconds=550))


@pytest.fixture
def ranks(reports, name):
    if name not in reports[0]:
        pytest.skip(f"needs {', '.join(LOOPS[name].needs)}")
    if errors := [each[name] for each in reports if isinstance(each[name], str)]:
        pytest.fail("\n".join(errors), pytrace=False)
    return [each[name] for each in reports]


@pytest.mark.parametrize("run", [1, (1, "resumed")], ids=["unbroken", "resumed"])
def test_lossless_is_ddp(ranks, name, run):
    loop, ddp, ours = LOOPS[name], ranks[0]["ddp"], [rank[run] for rank in ranks]
    rounding = loop.error * (ddp["final"] - ddp["first"]).norm()
    assert (ddp["final"] - ranks[1]["ddp"]["final"]).norm() <= rounding, "it is wrong under DDP"
    assert ddp["loss"] < 0.8 * ddp["first loss"]
    assert len(ours[0]["scored"]) >= 3
    for step in ours[0]["scored"]:
        scored = torch.stack([report["scored"][step] for report in ours])
        scored = scored.mean(0, keepdim=True) if loop.own_state else scored
        assert (scored - ddp["scored"][step]).norm(dim=1).max() <= rounding, step
    near = max(loop.error, 1e-4)
    for report in ours:
        assert (report["final"] - ddp["final"]).norm() <= rounding
        assert report["loss"] == pytest.approx(ddp["loss"], rel=0.02 if loop.own_buffers else near)
        assert loop.own_buffers or torch.allclose(report["buffers"], ddp["buffers"], atol=1e-4)


def test_compressed_ranks_agree_and_learn_as_much(ranks, name):
    loop, ddp = LOOPS[name], ranks[0]["ddp"]
    for run in 100, (100, "resumed"):
        first, second = (rank[run] for rank in ranks)
        assert first["shared"] == second["shared"]
        for step, weights in first["held"].items():
            assert loop.writes or torch.equal(weights, second["held"][step]), step
        assert (first["final"] - second["final"]).abs().max() <= loop.apart
        assert torch.equal(first["buffers"], second["buffers"])
        assert first["loss"] - ddp["loss"] < 0.1 * (ddp["first loss"] - ddp["loss"])
    if loop.resumes_exactly:
        unbroken, resumed = ranks[0][100]["final"], ranks[0][100, "resumed"]["final"]
        assert (unbroken - resumed).abs().max() <= loop.apart
