"""One short training on two ranks, through each way in.

A way is "thinwire", "ddp" for the framework's own DDP, or "none" for no exchange at all.
"""

import logging
import os
from contextlib import redirect_stdout
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import thinwire

BATCH, LOG_EVERY = 32, 50


class Task(nn.Module):
    """Gives the loss, and reads `meter` as each step begins. `options` are thinwire's."""

    def __init__(self, build, meter, **options):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.meter, self.marks, self.options = build(), meter, [], options

    def forward(self, images, labels):
        self.marks.append(self.meter())
        return {"loss": nn.functional.cross_entropy(self.net(images), labels)}

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)


def examples(count):
    """Random ones: the rate controller holds the ratio whatever they show."""
    images, labels = torch.randn(1024, 3, 32, 32), torch.randint(10, (1024,))
    return [{"images": images[i % 1024], "labels": labels[i % 1024]} for i in range(count)]


def loop(task, rows, way, folder, hook=False):
    model = DistributedDataParallel(task) if way == "ddp" or (hook and way != "none") else task
    optimizer, sync = task.optimizer(), None
    if way == "thinwire":
        join = thinwire.register if hook else partial(thinwire.attach, optimizer=optimizer)
        sync = join(model, **task.options)
    for batch in DataLoader(rows[dist.get_rank() :: 2], BATCH):
        optimizer.zero_grad()
        model(**batch)["loss"].backward()
        optimizer.step()
    if sync:
        sync.finish()


def with_lightning(task, rows, way, folder):
    import lightning

    from thinwire.integrations.lightning import ThinwireCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.task = task

        def training_step(self, batch, _):
            return self.task(**batch)["loss"]

        def configure_optimizers(self):
            return task.optimizer()

    logging.disable(logging.INFO)
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    place = {"strategy": "ddp", "devices": devices, "num_nodes": 2 // devices}
    lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        callbacks=[ThinwireCallback(**task.options)] * (way == "thinwire"),
        default_root_dir=folder,
        log_every_n_steps=LOG_EVERY,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **({"devices": 1} if way == "none" else place),
    ).fit(Module(), DataLoader(rows[::2] if way == "none" else rows, BATCH))


def with_trainer(task, rows, way, folder):
    from transformers import Trainer, TrainingArguments

    from thinwire.integrations.transformers import ThinwireCallback

    os.environ["TENSORBOARD_LOGGING_DIR"] = folder
    settings = TrainingArguments(
        folder,
        use_cpu=True,
        num_train_epochs=1,
        per_device_train_batch_size=BATCH,
        logging_steps=LOG_EVERY,
        report_to="tensorboard",
        save_strategy="no",
        disable_tqdm=True,
    )
    callbacks = [ThinwireCallback(**task.options)] * (way == "thinwire")
    optimizers = task.optimizer(), None
    trainer = Trainer(task, settings, None, rows, callbacks=callbacks, optimizers=optimizers)
    if way == "none":
        leave_unwrapped(trainer.accelerator)
    with redirect_stdout(None):
        trainer.train()


def with_accelerate(task, rows, way, folder):
    from accelerate import Accelerator

    from thinwire.integrations.accelerate import prepare

    accelerator, sync = Accelerator(cpu=True), None
    parts = task, task.optimizer(), DataLoader(rows, BATCH)
    if way == "none":
        leave_unwrapped(accelerator)
    if way == "thinwire":
        model, optimizer, loader, sync = prepare(accelerator, *parts, **task.options)
    else:
        model, optimizer, loader = accelerator.prepare(*parts)
    for batch in loader:
        optimizer.zero_grad()
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
    if sync:
        sync.finish()


def leave_unwrapped(accelerator):
    accelerator.prepare_model = partial(accelerator.prepare_model, evaluation_mode=True)


FRAMEWORKS = {
    "attach": loop,
    "register": partial(loop, hook=True),
    "lightning": with_lightning,
    "trainer": with_trainer,
    "accelerate": with_accelerate,
}
