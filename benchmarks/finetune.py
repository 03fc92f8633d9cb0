"""Fine-tune distilgpt2 on a text file through the Trainer, on two ranks: thinwire beside DDP.

    python benchmarks/finetune.py TEXT [PART ...]

The losses come from unshaped runs, since at a fixed ratio a link changes no result. The times
come from short runs at 20 Mbit/s, where one step of DDP takes minutes. Both methods get the
Trainer's defaults and the same batches. Results are appended to a file as they come, and parts
that it already holds are skipped.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from records import FOLDER

from thinwire.lab.emulator import emulate, switched
from thinwire.lab.launch import run_local
from thinwire.lab.train import interface_bytes

PARTS = ("thinwire-loss", "dense-loss", "thinwire-time", "dense-time")
SETTINGS = ("model", "steps", "batch", "length", "seed", "mbit", "timed_steps", "ratio")
HELD_OUT = 64  # Sequences, spread over the last tenth of the text.


def sequences(args: argparse.Namespace) -> tuple[list[dict], list[dict]]:
    import torch
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(args.text.read_text(), verbose=False)["input_ids"])
    rows = [{"input_ids": r, "labels": r} for r in tokens.unfold(0, args.length, args.length)]
    train, rest = rows[: len(rows) * 9 // 10], rows[len(rows) * 9 // 10 :]
    return train, rest[:: max(len(rest) // HELD_OUT, 1)][:HELD_OUT]


def rank(args: argparse.Namespace, part: str, folder: str) -> None:
    import torch.distributed as dist
    from torch.nn.parallel import DistributedDataParallel
    from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

    from thinwire.integrations.transformers import ThinwireCallback

    ours, timed = part.startswith("thinwire"), part.endswith("time")
    steps = (args.timed_steps if ours else 1) if timed else args.steps
    marks = []

    class Clock(TrainerCallback):
        def on_train_begin(self, *_, **__):
            dist.barrier()
            self.on_step_end()

        def on_step_end(self, *_, **__):
            marks.append((time.perf_counter(), interface_bytes()))

    settings = TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=steps,
        seed=args.seed,
        per_device_train_batch_size=args.batch,
        eval_strategy="steps" if ours and not timed else "no",  # Once, before `finish`.
        eval_steps=steps,
        save_strategy="no",
        disable_tqdm=True,
    )
    train, held_out = sequences(args)
    callbacks = [ThinwireCallback(ratio=args.ratio)] * ours + [Clock()]
    model = AutoModelForCausalLM.from_pretrained(args.model)
    trainer = Trainer(model, settings, None, train, held_out, callbacks=callbacks)
    # Both ranks have loaded the same weights. Broadcasting them would add minutes, untimed.
    handler = trainer.accelerator.ddp_handler
    keywords = handler.to_kwargs() | {"init_sync": False}
    handler.to_kwargs = lambda: keywords

    result = {}
    if part == "dense-loss":
        result["loss_at_start"] = trainer.evaluate()["eval_loss"]
        # `evaluate` leaves a mark that would keep `train` from wrapping the model in DDP.
        vars(model).pop("_is_accelerate_prepared", None)
    trainer.train()
    assert ours or isinstance(trainer.model_wrapped, DistributedDataParallel)
    dist.barrier()
    end = time.perf_counter(), interface_bytes()
    if timed:
        # The first step of thinwire has no round to wait for, so it is left out.
        spans = list(pairwise(marks))[ours:]
        result["step_seconds"] = statistics.mean(b[0] - a[0] for a, b in spans)
        result["step_bytes"] = statistics.mean(b[1] - a[1] for a, b in spans)
        result["finish_seconds"], result["finish_bytes"] = (
            b - a for a, b in zip(marks[-1], end, strict=True)
        )
    else:
        if ours:
            logs = trainer.state.log_history
            result["loss_before_finish"] = next(r["eval_loss"] for r in logs if "eval_loss" in r)
        result["loss"] = trainer.evaluate()["eval_loss"]
    if ours:
        result["ratio_reached"] = callbacks[0].sync.stats(detail=False)["ratio"]
    if dist.get_rank() == 0:
        with args.results.open("a") as file:
            print(json.dumps(key(args, part) | result), file=file)
    dist.destroy_process_group()


def key(args: argparse.Namespace, part: str) -> dict:
    """What a part's result depends on."""
    unused = {"steps"} if part.endswith("time") else {"mbit", "timed_steps"}
    unused |= {"ratio", "timed_steps"} if part.startswith("dense") else set()
    settings = {name: getattr(args, name) for name in SETTINGS if name not in unused}
    return {"part": part, "text": args.text.name} | settings


def found(args: argparse.Namespace, part: str) -> dict | None:
    rows = map(json.loads, args.results.read_text().splitlines())
    return next((row for row in rows if key(args, part).items() <= row.items()), None)


def launch(args: argparse.Namespace, part: str) -> None:
    from huggingface_hub import snapshot_download

    if not Path(args.model).is_dir():  # No packet leaves the emulated network.
        snapshot_download(args.model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    command, env = [sys.executable, *sys.argv, "--rank-of", part], {"HF_HUB_OFFLINE": "1"}
    if part.endswith("time"):
        code = emulate(switched(2, 1e6 * args.mbit, 1e6 * args.mbit), command, env)
    else:
        code = run_local(command, 2, env)
    if code:
        raise SystemExit(code)


def report(args: argparse.Namespace) -> None:
    ours, dense, ours_timed, dense_timed = rows = [found(args, part) for part in PARTS]
    for part, row in zip(PARTS, rows, strict=True):
        figures = [f"{k} {v:.5g}" for k, v in (row or {}).items() if k not in key(args, part)]
        print(f"{part:14} {', '.join(figures) or 'not run'}")
    if ours and dense:
        print(f"Validation loss: {ours['loss'] / dense['loss'] - 1:+.2%} on DDP's.")
    if ours_timed and dense_timed:
        step, slow = ours_timed["step_seconds"], dense_timed["step_seconds"]
        whole = args.steps * slow / (args.steps * step + ours_timed["finish_seconds"])
        print(f"A step is {slow / step:.1f} times as fast as DDP's.")
        print(f"From those times, {args.steps} steps and finish() are {whole:.1f} times as fast.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=2, help="Sequences for each rank.")
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ratio", type=float, default=100)
    parser.add_argument("--mbit", type=float, default=20)
    parser.add_argument("--timed-steps", type=int, default=12, help="Of thinwire. DDP takes one.")
    parser.add_argument("--results", type=Path, default=FOLDER / "finetune.jsonl")
    parser.add_argument("--rank-of", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}")
    if args.rank_of:
        with tempfile.TemporaryDirectory() as folder:
            return rank(args, args.rank_of, folder)
    args.results.touch()
    for part in args.parts or PARTS:
        if not found(args, part):
            launch(args, part)
    report(args)


if __name__ == "__main__":
    main()
