"""Several trainings on two ranks, in one launch, since importing the Trainer takes seconds."""

import copy
import shutil

import probe
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

from thinwire import InputError
from thinwire.integrations.transformers import ThinwireCallback

tokens = torch.randint(64, (96, 8), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": row, "labels": row} for row in tokens]
CONFIG = GPT2Config(
    vocab_size=64, n_positions=8, n_embd=128, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
)


class Recorder(TrainerCallback):
    def __init__(self, report, fail_at):
        self.report, self.fail_at = report, fail_at

    def on_step_begin(self, args, state, control, **_):
        if (probe.RANK, state.global_step) == self.fail_at:
            raise ValueError("a bad batch")

    def on_prediction_step(self, *_, model, **__):
        self.report.setdefault("evaluated", []).append(probe.weights(model))

    def on_log(self, args, state, control, logs, **_):
        self.report.setdefault("logs", []).append((state.global_step, logs))


def train(name, way="constructor", resume=None, fail_at=None, **settings):
    callback, report = ThinwireCallback(**probe.OPTIONS), {}
    torch.manual_seed(probe.RANK)
    model = GPT2LMHeadModel(CONFIG)
    model.register_forward_pre_hook(
        lambda *_: probe.before_forward(model, report) if model.training else None
    )

    def after_layers(_, __, given, ___):
        if model.training:
            wait = getattr(given["num_items_in_batch"], "wait", None)
            report.setdefault("count awaited", []).append(wait and wait.cache_info().currsize)

    model.transformer.register_forward_hook(after_layers, with_kwargs=True)
    every = {"eval_strategy": "steps", "eval_steps": 4, "save_steps": 4, "logging_steps": 4}
    args = TrainingArguments(
        probe.FOLDER / name,
        use_cpu=True,
        max_steps=12,
        per_device_train_batch_size=4,
        learning_rate=1e-3,
        disable_tqdm=True,
        **every | settings,
    )
    with probe.watched(report):
        callbacks = [Recorder(report, fail_at)] + [callback] * (way != "added")
        trainer = Trainer(
            model, args, train_dataset=ROWS, eval_dataset=ROWS[:8], callbacks=callbacks
        )
        if way == "added":
            trainer.add_callback(callback)
        if way == "removed":
            trainer.remove_callback(callback)
        try:
            trainer.train(resume_from_checkpoint=resume)
        except Exception as error:
            return {"error": f"{type(error).__name__}: {error}"}
    report["marked"] = hasattr(model, "_is_accelerate_prepared")
    report |= {"history": trainer.state.log_history, "best": trainer.state.best_model_checkpoint}
    return report | (probe.ending(model, callback.sync) if callback.sync else {})


class Swapping(TrainerCallback):
    def __init__(self, report):
        self.report = report

    def on_train_begin(self, *_, model, **__):
        self.average, self.report["first"] = probe.Average(model), probe.flat(model)

    def on_step_end(self, args, state, control, **_):
        self.average.update()
        if state.global_step % 2 == 0:
            self.average.swap()
            self.report["trainer"].evaluate()
            self.average.swap()

    def on_prediction_step(self, *_, model, **__):
        self.report["scored"] = probe.flat(model)

    def on_train_end(self, *_, **__):
        self.average.swap()


def beside(place=None, batch=3, accumulation=1, weight=1, ratio=1, added=False):
    """An epoch that is linear in the gradients, over rows with 1 to 7 tokens to learn."""
    rows = [
        row | {"labels": row["labels"].masked_fill(torch.arange(8) > 1 + i % 7, -100)}
        for i, row in enumerate(ROWS[:24])
    ]
    config = copy.deepcopy(CONFIG)
    config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = 0
    torch.manual_seed(probe.RANK)
    model, report = GPT2LMHeadModel(config), {}
    args = TrainingArguments(
        probe.FOLDER / "beside",
        use_cpu=True,
        num_train_epochs=1,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=accumulation,
        optim="sgd",
        learning_rate=0.05,
        max_grad_norm=0,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    callbacks = [Swapping(report)]
    ours = ThinwireCallback(**probe.OPTIONS | {"ratio": ratio, "weight": weight})
    if place is not None:
        callbacks.insert(place, ours)
    report["trainer"] = trainer = Trainer(model, args, None, rows, rows[:2], callbacks=callbacks)
    if added:
        trainer.add_callback(ours)
    try:
        trainer.train()
    except InputError as error:
        return {"error": str(error)}
    return report | {"trainer": None, "final": probe.flat(model)}


def damaged():
    """Resumes from the folder of a run whose last checkpoint has a file that is cut short."""
    if probe.RANK == 0:
        folder = shutil.copytree(probe.FOLDER / "whole", probe.FOLDER / "damaged")
        path = next(folder.glob("checkpoint-12/thinwire/rank-1-*"))
        path.write_bytes(path.read_bytes()[:999])
    torch.distributed.barrier()
    return train("damaged", resume=True)


share = [5, 1][probe.RANK]
best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
probe.write(
    {
        "whole": train("whole", save_total_limit=2),
        "resumed": train("resumed", resume=str(probe.FOLDER / "whole/checkpoint-8")),
        "best": train("best", **best),
        "added": train("added", "added"),
        "removed": train("removed", "removed"),
        "damaged": damaged(),
        "ddp": beside(),
        "ours first": beside(0),
        "ours last": beside(1),
        "compressed": beside(1, ratio=100),
        "batches": beside(1, batch=share, weight=share),
        "accumulation": beside(1, batch=1, accumulation=share, weight=share),
        "refused": beside(batch=share, added=True),
        "stopped": train("stopped", fail_at=(1, 2)),
    }
)
