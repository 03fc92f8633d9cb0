"""Several trainings on two ranks, in one launch, since importing the Trainer takes seconds."""

import probe
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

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


best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
probe.write(
    {
        "whole": train("whole", save_total_limit=2),
        "resumed": train("resumed", resume=str(probe.FOLDER / "whole/checkpoint-8")),
        "best": train("best", **best),
        "added": train("added", "added"),
        "removed": train("removed", "removed"),
        "stopped": train("stopped", fail_at=(1, 2)),
    }
)
