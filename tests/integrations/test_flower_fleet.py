"""Flower's own processes, end to end."""

import json
from contextlib import closing

import pytest

pytest.importorskip("flwr")

from tests.integrations.flower_app.fleet import Fleet
from tests.integrations.flower_app.quadratic import SIZE

MODEL_BYTES = 4 * SIZE


@pytest.mark.timeout(600)  # Flower starts a process for each message: slow on a busy machine.
def test_a_fleet_loses_a_node_resumes_and_agrees(tmp_path):
    def report(run):
        path = tmp_path / f"report-{run}.json"
        fleet.wait_for(path.exists)
        return json.loads(path.read_text())

    with closing(Fleet(tmp_path)) as fleet:
        fleet.start(nodes=3)
        run = fleet.submit(f"folder='{tmp_path}' rounds=2")
        fleet.wait_for((tmp_path / "doomed").exists)
        fleet.kill(0)
        (tmp_path / "doomed").rename(tmp_path / "killed")
        first = report(run)
        second = report(fleet.submit(f"folder='{tmp_path}' rounds=1 evaluate=true"))
        down, up = sum(fleet.relay.down), sum(fleet.relay.up)

    # Five first downloads, three in the first run and two in the second. Plain Flower would send
    # five models more, and get seven back. These counts include all of HTTP, polls and the app.
    assert 5 * MODEL_BYTES < down < 5.2 * MODEL_BYTES
    assert 7 * MODEL_BYTES / 110 < up < 7 * MODEL_BYTES / 30
    assert [each["thinwire/whole-models"] for each in first["train"]] == [3, 0]
    uploads = [each["thinwire/bytes-up"] for each in first["train"] + second["train"]]
    assert [round(size / (MODEL_BYTES / 100)) for size in uploads] == [3, 2, 2]
    assert second["evaluate"][0]["thinwire/whole-models"] == 0

    held = [path.read_text() for path in tmp_path.glob("held-*")]
    assert held == [second["fingerprint"]] * 2
    assert first["loss"][0] > first["loss"][1] == second["loss"][0] > second["loss"][1]
    assert (first["count"], second["count"]) == (2**60 + 2, 2**60 + 3)
