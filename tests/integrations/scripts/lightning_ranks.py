"""Several fits on two ranks, in one launch, since importing Lightning takes seconds."""

import os
import signal

import lightning
import probe
import pytorch_lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from thinwire.integrations.lightning import ThinwireCallback

torch.manual_seed(0)
x = torch.randn(64, 64)
LOADER = DataLoader(TensorDataset(x, x[:, :4].argmax(1)), batch_size=8)  # Four steps an epoch.


def make(pl, report, seed, manual=False, mishap=lambda step: None):
    class Net(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = not manual
            layers = nn.Linear(64, 512), nn.BatchNorm1d(512), nn.Linear(512, 256), nn.Linear(256, 4)
            self.layers = nn.Sequential(*layers)

        def training_step(self, batch, _):
            probe.before_forward(self, report)
            mishap(self.global_step)
            loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
            if manual:
                self.optimizers().zero_grad()
                self.manual_backward(loss)
                self.optimizers().step()
            return loss

        def validation_step(self, batch, _):
            report.setdefault("evaluated", []).append(probe.weights(self))

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-3)

    torch.manual_seed(seed)
    return Net()


def trainer_of(pl, *callbacks, **settings):
    fixed = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "max_epochs": 3}
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    brief = {"num_sanity_val_steps": 0, "limit_val_batches": 1}
    saves = any(isinstance(each, pl.callbacks.ModelCheckpoint) for each in callbacks)
    settings = fixed | quiet | brief | settings
    return pl.Trainer(callbacks=list(callbacks), enable_checkpointing=saves, **settings)


def fit(pl, *callbacks, resume=None, manual=False, mishap=lambda step: None, **settings):
    callback = ThinwireCallback(**probe.OPTIONS)
    with probe.watched({}) as report:
        model = make(pl, report, probe.RANK, manual, mishap)
        trainer = trainer_of(pl, callback, *callbacks, **settings)
        try:
            trainer.fit(model, LOADER, LOADER, ckpt_path=resume)
        except BaseException as error:
            return {"error": f"{type(error).__name__}: {error}"}
        trainer.validate(model, LOADER, verbose=False)
    return report | probe.ending(model, callback.sync)


def validate(*callbacks):
    with probe.watched({}) as report:
        model = make(lightning.pytorch, report, probe.RANK)
        trainer_of(lightning.pytorch, *callbacks).validate(model, LOADER, verbose=False)
    return report


class Plain(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(probe.RANK)
        self.layers = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 4))
        self.report, self.lr = {}, 0.05
        self.trained = list(self.parameters())

    def training_step(self, batch, _):
        self.report.setdefault("first", probe.flat(self))
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def validation_step(self, batch, _):
        self.report["scored"] = probe.flat(self)

    def configure_optimizers(self):
        return torch.optim.SGD(self.trained, self.lr, 0.5)


class Swapping(lightning.Callback):
    def on_fit_start(self, trainer, model):
        self.average = probe.Average(model)

    def on_train_batch_end(self, *_):
        self.average.update()

    def on_validation_start(self, *_):
        self.average.swap()

    on_validation_end = on_train_end = on_validation_start


class Unfreezing(lightning.pytorch.callbacks.BaseFinetuning):
    def freeze_before_training(self, model):
        model.trained = list(model.layers[2].parameters())
        # DDP would never reduce what is frozen at the start. Without an optimizer, it is as good.
        if any(isinstance(each, ThinwireCallback) for each in model.trainer.callbacks):
            self.freeze(model.layers[0])

    def finetune_function(self, model, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(model.layers[0], optimizer, initial_denom_lr=1)


def beside(*callbacks, resume=None):
    """A fit that is linear in the gradients, with or without thinwire among the callbacks."""
    model = Plain()
    trainer = trainer_of(lightning.pytorch, *callbacks, num_sanity_val_steps=1)
    with probe.watched(model.report):
        trainer.fit(model, LOADER, LOADER, ckpt_path=resume)
    return model.report | {"final": probe.flat(model)}


def in_any_order():
    kit = lightning.pytorch.callbacks
    others = {
        "swap": Swapping,
        "ema": lambda: kit.EMAWeightAveraging(decay=0.8),
        "swa": lambda: kit.StochasticWeightAveraging(0.05, swa_epoch_start=2),
        "unfreezing": Unfreezing,
        "tuner": lambda: kit.LearningRateFinder(0.01, 0.1, 4, update_attr=False),
    }
    reports = {}
    for name, other in others.items():
        reports[name] = beside(other())
        for ratio in (1, 100) if name in ("swap", "ema") else (1,):
            options = probe.OPTIONS | {"ratio": ratio}
            reports[f"{name} first {ratio}"] = beside(other(), ThinwireCallback(**options))
            reports[f"{name} last {ratio}"] = beside(ThinwireCallback(**options), other())
    return reports


def sigterm(step):
    if (probe.RANK, step) == (0, 2):
        os.kill(os.getpid(), signal.SIGTERM)


new, old, folder = lightning.pytorch, pytorch_lightning, probe.FOLDER
last_two = new.callbacks.ModelCheckpoint(
    folder / "saved", "{step}", monitor="step", mode="max", save_top_k=2, save_last=True
)
rescue = new.callbacks.ModelCheckpoint(folder / "rescued", "model", save_on_exception=True)
logger = new.loggers.CSVLogger(folder, "logs", version=0)
probe.write(
    {
        "whole": fit(new, last_two, logger=logger, log_every_n_steps=4),
        "resumed": fit(new, resume=folder / "saved/step=8.ckpt"),
        "manual": fit(old, manual=True),
        "unaligned": validate(ThinwireCallback(**probe.OPTIONS)),
        "broadcast": validate(),
        "unshared": fit(new, strategy="auto", devices=1),
        **in_any_order(),
        "stopped": fit(new, rescue, mishap=sigterm),
    }
)
