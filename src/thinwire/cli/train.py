"""`thinwire train`."""

import os
import sys
from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

lazy from rich.console import Console
lazy from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from thinwire.cli.hosts import meeting_options
from thinwire.errors import InputError, require_extra
from thinwire.route.units import format_size
lazy from thinwire.lab import train as trainer
lazy from thinwire.lab.launch import check_workers, run_local
lazy from thinwire.lab.settings import RunFolder, Settings


def train_options(parser: ArgumentParser) -> None:
    def add(flag: str, default: object, text: str, **more: Any) -> None:
        if default is False:
            more["action"] = "store_true"
        elif default is not None:
            more["type"], text = type(default), f"{text} [{default}]"
        parser.add_argument(flag, default=default, help=f"{text}.", **more)

    add("--model", "resnet8", "alexnet, resnet8, resnet20 or resnet18")
    add("--dataset", "digits", "digits, mnist or cifar10")
    add("--data", None, "A folder with the data; else it downloads", metavar="DIR")
    add("--workers", None, "Ranks to start here; not with torchrun", type=int, metavar="N")
    add("--method", "thinwire", "thinwire, hook (on DDP's gradients) or ddp")
    add("--steps", 1200, "Optimizer steps")
    add("--batch", 32, "Images for each worker in a step")
    add("--optimizer", "sgd", "sgd or adamw")
    add("--lr", None, "The peak learning rate", type=float)
    add("--augment", False, "Shift images; flip CIFAR-10's")
    add("--seed", 0, "Of the first weights, the batches and the shifts")
    add("--device", "cpu", "With cuda, each rank of a machine takes its own GPU")
    add("--ratio", "auto", "A number from 1 (lossless) up, or auto")
    add("--rule", "entropy", "entropy, paper or topk")
    add("--pattern", "auto", "auto, multicast or merge")
    add("--topology", None, "A network file; else it is measured", metavar="FILE")
    add("--server", False, "Merge at a node that only serves")
    add("--sync-every", 1, "Steps for each round", metavar="N")
    add("--late", False, "Apply every round a step late")
    meeting_options(parser)
    add("--checkpoint-every", 500, "Steps between checkpoints, or 0", metavar="N")
    add("--out", None, "The run folder. An unfinished run resumes", type=Path, metavar="DIR")
    add("--quiet", False, "Print only errors")


def train(workers: int | None, out: Path | None, quiet: bool, ratio: str, **given: Any) -> None:
    """Train an image classifier, here or under torchrun."""
    require_extra("lab", "rich")
    settings = Settings.of(given | {"ratio": _ratio(ratio)})
    size = os.environ.get("WORLD_SIZE")
    if size is not None and workers is not None and size != str(workers):
        raise InputError(f"leave out --workers: the launcher has started {size} ranks")
    if size is None:
        check_workers(1 if workers is None else workers)
        network = trainer.check(settings, workers or 1).network
    folder = RunFolder.open(settings, out)
    if size is None and workers is not None and workers > 1:
        command = [sys.executable, "-m", "thinwire", *sys.argv[1:], "--out", str(folder.path)]
        dense = settings.exchange.method == "ddp"
        relays = network.named("relay", "server") if network and not dense else ()
        sys.exit(run_local(command, workers, relays=relays))
    with _progress(
        settings.steps, shown=not quiet and os.environ.get("RANK", "0") == "0"
    ) as report:
        result = trainer.train(settings, folder, report)
    if result is not None and not quiet:
        print(
            f"Test accuracy {result['accuracy']:.2%} at ratio {result['ratio']:.0f}, with "
            f"{format_size(result['bytes_sent'])} sent in {result['seconds']:.1f} s. "
            f"The run is in {folder.path}."
        )


def _ratio(text: str) -> float | str:
    try:
        return text if text == "auto" else float(text.removesuffix("x"))
    except ValueError:
        raise InputError(f"--ratio must be auto or a number, not {text!r}") from None


@contextmanager
def _progress(steps: int, shown: bool) -> Iterator[Callable[[dict[str, Any]], None]]:
    """A bar on a terminal, and a line now and then in a log."""
    console = Console(stderr=True, highlight=False)
    columns = BarColumn(20), MofNCompleteColumn(), "{task.description}", TimeRemainingColumn()
    live = shown and console.is_terminal
    with Progress(*columns, console=console, refresh_per_second=2, disable=not live) as bar:
        task = bar.add_task("starting", total=steps)

        def report(row: dict[str, Any]) -> None:
            sent, step = format_size(row["bytes_sent"]), row["step"]
            text = f"loss {row['loss']:.3f}  ratio {row['ratio']:.0f}  sent {sent}"
            bar.update(task, completed=step, description=text)
            if shown and not live and (step % 100 == 0 or step == steps):
                console.print(f"step {step}/{steps}  {text}")

        yield report
