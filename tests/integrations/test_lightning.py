import csv
import pickle

import pytest
import torch
from torch.utils.data import DataLoader

from tests.integrations.scripts import launching
from thinwire import InputError
from thinwire.weights.pieces import checksum

pl = pytest.importorskip("lightning.pytorch")

from thinwire.integrations.lightning import ThinwireCallback  # noqa: E402

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lightning")


@pytest.fixture(scope="module")
def runs(folder):
    return launching.launch("lightning_ranks.py", folder)


@pytest.mark.parametrize("run", ["whole", "manual"])  # The latter is on pytorch_lightning.
def test_our_traffic_replaces_ddps(runs, run):
    launching.assert_ours_ran(runs[run])
    for report in runs[run]:
        launching.assert_steps_are_quiet(report, 4)


def test_resumes_exactly(runs):
    launching.assert_resumed_exactly(runs["whole"], runs["resumed"])


def test_validates_and_saves_the_shared_weights(runs, folder):
    first, second = runs["whole"]
    saved = torch.load(folder / "saved/step=8.ckpt")["state_dict"]
    assert first["evaluated"] == second["evaluated"]
    assert first["evaluated"][1] == checksum(saved[name] for name in first["weights"])


@pytest.mark.parametrize("place", ["first", "last"])
@pytest.mark.parametrize("other", ["swap", "ema", "swa", "unfreezing", "tuner"])
def test_any_order_of_callbacks_gives_ddps_result(runs, other, place):
    launching.assert_like_ddp(runs, f"{other} {place} 1", other, 1e-4)


@pytest.mark.parametrize("other", ["swap", "ema"])
def test_the_order_does_not_matter_with_compression_either(runs, other):
    launching.assert_like_ddp(runs, f"{other} first 100", f"{other} last 100", 0)
    launching.assert_like_ddp(runs, f"{other} first 100", other, 0.7)


def test_rank_files_come_and_go_with_checkpoints(runs, folder):
    kept = {"last.ckpt", "step=8.ckpt", "step=12.ckpt"}
    assert {path.name for path in (folder / "saved").glob("*.ckpt")} == kept
    found = sorted((path.parent.stem, path.name[:11]) for path in folder.glob("saved/*/*"))
    assert found == [(name, f"rank-{rank}-of-2") for name in sorted(kept) for rank in (0, 1)]


def test_logs_each_layer_at_lightnings_interval(runs, folder):
    with (folder / "logs/version_0/metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["step"] for row in rows] == ["3", "7", "11"]
    assert 0 < float(rows[-1]["thinwire_density/layers.2.weight"]) < 0.2
    assert float(rows[-1]["thinwire_entropy/layers.2.weight"]) != 0
    assert float(rows[-1]["thinwire_bytes/layers.2.weight"]) > 0
    assert float(rows[-1]["thinwire/bytes_sent"]) > float(rows[0]["thinwire/bytes_sent"])


def test_validate_alone_aligns_the_weights_off_gloo(runs):
    ours, usual = runs["unaligned"][1], runs["broadcast"][1]
    assert ours["evaluated"] == usual["evaluated"]
    assert ours["gloo_bytes"] < usual["gloo_bytes"] / 20


def test_sigterm_on_one_rank_stops_and_saves_both(runs, folder):
    first, second = runs["stopped"]
    assert first["error"].startswith("SIGTERMException")
    assert second["error"].startswith("PeerLost: rank 0")
    assert len(list(folder.glob("rescued/model.ckpt.thinwire/rank-*.pt"))) == 2


def test_ranks_that_lightning_does_not_know_of_are_refused(runs):
    assert all("joined 2 ranks" in report["error"] for report in runs["unshared"])


class Line(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch, _):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_a_lone_process_resumes_from_a_url(tmp_path):
    url, loader = f"memory://{tmp_path.name}", DataLoader(torch.ones(3, 1))
    for epochs, resume in [(1, None), (2, f"{url}/saved.ckpt")]:
        callback, saver = ThinwireCallback(), pl.callbacks.ModelCheckpoint(url, "saved")
        trainer = pl.Trainer(callbacks=[callback, saver], max_epochs=epochs, **QUIET)
        trainer.fit(Line(), loader, ckpt_path=resume)
    assert callback.sync.stats()["steps"] == 6
    assert pickle.loads(pickle.dumps(callback)).sync is None


def test_refuses_what_it_cannot_do():
    with pytest.raises(InputError, match="try ratio"):
        ThinwireCallback(ration=100)
    hooked = pl.strategies.DDPStrategy(ddp_comm_hook=print)
    for strategy, cause in [(pl.strategies.FSDPStrategy(), "FSDP"), (hooked, "ddp_comm_hook")]:
        trainer = pl.Trainer(**QUIET)
        trainer._accelerator_connector.strategy = strategy  # FSDP cannot be chosen on a CPU.
        with pytest.raises(InputError, match=cause):
            ThinwireCallback().setup(trainer, Line(), "fit")
