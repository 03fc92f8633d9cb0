"""Runs a framework's script on real processes, and checks what all of their reports must show."""

import sys
from pathlib import Path

import pytest
import torch

from thinwire.lab.launch import run_local


def launch(script, folder, workers=2, *words):
    """For each of the script's runs, the ranks' reports."""
    if sys.platform != "linux":
        pytest.skip("the ranks read their sockets' counters from Linux")
    command = [sys.executable, str(Path(__file__).with_name(script)), str(folder), *map(str, words)]
    env = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    assert run_local(command, workers, env) == 0
    ranks = [torch.load(folder / f"report-{rank}.pt") for rank in range(workers)]
    return {name: [reports[name] for reports in ranks] for name in ranks[0]}


def assert_ours_ran(ranks, first_broadcast=False):
    """Twelve steps on two ranks that began with different weights."""
    dense = ranks[0]["dense_bytes"]
    assert ranks[0]["state"] == ranks[1]["state"]
    for rank, report in enumerate(ranks):
        stats = report["stats"]
        assert stats["steps"] == 12
        assert 90 < stats["ratio"] < 110
        assert 12 * dense / 110 < stats["bytes_received"] < 1.5 * dense
        assert report["gloo_bytes"] < dense * (first_broadcast * rank + 0.05)


def assert_steps_are_quiet(report, between):
    """Within each `between` passes, there is no collective, and no weight is awaited early."""
    for start in range(0, len(report["gated"]), between):
        assert len(set(report["collectives"][start : start + between])) == 1
        assert set(report["gated"][start + 1 : start + between]) == {len(report["weights"])}


def assert_resumed_exactly(whole, resumed):
    for first, second in zip(whole, resumed, strict=True):
        assert len(second["gated"]) == len(first["gated"]) // 3
        assert (second["state"], second["stats"]["steps"]) == (first["state"], 12)
        assert not [text for text in second["warnings"] if "has no file" in text]


def assert_like_ddp(runs, name, ddp, error):
    """What was scored and what is left at the end are DDP's, to `error` of the way travelled."""
    for ours, theirs in zip(runs[name], runs[ddp], strict=True):
        assert torch.equal(ours["final"], runs[name][0]["final"])
        way = (theirs["final"] - theirs["first"]).norm()
        for key in "first", "scored", "final":
            assert (ours[key] - theirs[key]).norm() <= error * way, key
