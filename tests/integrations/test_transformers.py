from importlib.util import find_spec

import pytest

from tests.integrations.scripts import launching
from thinwire.weights.pieces import checksum

if not (find_spec("transformers") and find_spec("accelerate")):  # Importing them takes seconds.
    pytest.skip("needs the transformers extra", allow_module_level=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("transformers")


@pytest.fixture(scope="module")
def runs(folder):
    return launching.launch("transformers_ranks.py", folder)


def saved_weights(checkpoint, report):
    from safetensors.torch import load_file

    saved = load_file(f"{checkpoint}/model.safetensors")
    return checksum(saved[name] for name in report["weights"])


def test_our_traffic_replaces_ddps(runs):
    launching.assert_ours_ran(runs["whole"])
    for report in runs["whole"]:
        launching.assert_steps_are_quiet(report, 4)
        assert report["count awaited"] == [0] * 12


@pytest.mark.parametrize("run", ["ours first", "ours last", "batches", "accumulation"])
def test_gives_ddps_result_with_unequal_tokens_and_batches_in_any_order(runs, run):
    launching.assert_like_ddp(runs, run, "ddp", 1e-4)


def test_ranks_end_with_one_average_under_compression(runs):
    launching.assert_like_ddp(runs, "compressed", "ddp", 0.7)


def test_unequal_numbers_of_steps_are_refused(runs):
    assert all("would take [3, 12] steps" in report["error"] for report in runs["refused"])


def test_resumes_from_the_newest_checkpoint_that_is_whole(runs):
    launching.assert_resumed_exactly(runs["whole"], runs["damaged"])
    assert any("rank-1-of-2" in text for text in runs["damaged"][0]["warnings"])


def test_resumes_exactly(runs):
    launching.assert_resumed_exactly(runs["whole"], runs["resumed"])


def test_evaluates_and_saves_the_shared_weights(runs, folder):
    first, second = runs["whole"]
    assert first["evaluated"] == second["evaluated"]
    assert first["evaluated"][1] == saved_weights(folder / "whole/checkpoint-8", first)
    assert {path.name for path in folder.glob("whole/*")} == {"checkpoint-8", "checkpoint-12"}


def test_the_best_model_is_left_as_it_was_saved(runs):
    for report in runs["best"]:
        assert report["best"].endswith("checkpoint-4")
        assert checksum(report["weights"].values()) == saved_weights(report["best"], report)


def test_logs_reach_loggers_but_not_the_history(runs):
    report = runs["whole"][0]
    ours = {step: logs for step, logs in report["logs"] if "thinwire/ratio" in logs}
    assert list(ours) == [4, 8, 12]
    assert 0 < ours[12]["thinwire_density/transformer.h.0.mlp.c_fc.weight"] < 0.2
    assert not [name for row in report["history"] for name in row if "thinwire" in name]


def test_added_later_it_warns_of_the_first_broadcast(runs):
    launching.assert_ours_ran(runs["added"], first_broadcast=True)
    assert runs["added"][0]["state"] == runs["whole"][0]["state"]
    assert any("unencrypted" in text for text in runs["added"][0]["warnings"])


def test_without_it_ddp_is_back(runs):
    assert runs["removed"][0]["gloo_bytes"] > 12 * runs["whole"][0]["dense_bytes"]
    assert not runs["whole"][0]["marked"]


def test_an_exception_reaches_the_other_rank(runs):
    first, second = runs["stopped"]
    assert second["error"] == "ValueError: a bad batch"
    assert first["error"].startswith("PeerLost: rank 1") and "a bad batch" in first["error"]
