"""`thinwire train`."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from thinwire.errors import InputError


def train(
    model: Annotated[str, Option(help="alexnet, resnet8, resnet20 or resnet18.")] = "resnet8",
    dataset: Annotated[str, Option(help="digits, mnist or cifar10.")] = "digits",
    data: Annotated[str | None, Option(help="A folder with the data; else it downloads.")] = None,
    workers: Annotated[int | None, Option(help="Ranks to start here; not with torchrun.")] = None,
    method: Annotated[str, Option(help="thinwire, hook (on DDP's gradients) or ddp.")] = "thinwire",
    steps: int = 1200,
    batch: Annotated[int, Option(help="Images for each worker in a step.")] = 32,
    optimizer: Annotated[str, Option(help="sgd or adamw.")] = "sgd",
    lr: Annotated[float | None, Option(help="The peak learning rate.")] = None,
    augment: Annotated[bool, Option("--augment", help="Shift images; flip CIFAR-10's.")] = False,
    seed: int = 0,
    device: str = "cpu",
    ratio: Annotated[str, Option(help="A number from 1 (lossless) up, or auto.")] = "auto",
    rule: Annotated[str, Option(help="entropy, paper or topk.")] = "entropy",
    pattern: Annotated[str, Option(help="auto, multicast or merge.")] = "auto",
    topology: Annotated[str | None, Option(help="A network file; else it is measured.")] = None,
    server: Annotated[bool, Option("--server", help="Merge at a node that only serves.")] = False,
    sync_every: Annotated[int, Option(help="Steps for each round.")] = 1,
    late: Annotated[bool, Option("--late", help="Apply every round a step late.")] = False,
    timeout: Annotated[float, Option(help="Seconds of silence before a peer is lost.")] = 60.0,
    insecure: Annotated[bool, Option("--insecure", help="Do without THINWIRE_KEY.")] = False,
    checkpoint_every: Annotated[int, Option(help="Steps between checkpoints, or 0.")] = 500,
    out: Annotated[Path | None, Option(help="The run folder. An unfinished run resumes.")] = None,
    quiet: Annotated[bool, Option("--quiet", help="Print only errors.")] = False,
) -> None:
    """Train an image classifier, here or under torchrun."""
    given = {k: v for k, v in locals().items() if k not in ("workers", "out", "quiet")}

    from thinwire.lab.settings import RunFolder, Settings
    from thinwire.route.units import format_size

    given["ratio"] = _ratio(ratio)
    settings = Settings(**given)
    size = os.environ.get("WORLD_SIZE")
    if size is not None and workers is not None and size != str(workers):
        raise InputError(f"leave out --workers: the launcher has started {size} ranks")

    from thinwire.lab import train as trainer
    from thinwire.lab.launch import check_workers, run_local

    if size is None:
        check_workers(1 if workers is None else workers)
        network = trainer.prepare(settings, workers or 1)[1].network
    folder = RunFolder.open(settings, out)
    if size is None and workers is not None and workers > 1:
        command = [sys.executable, "-m", "thinwire", *sys.argv[1:], "--out", str(folder.path)]
        relays = network.named("relay", "server") if network and method != "ddp" else ()
        sys.exit(run_local(command, workers, relays=relays))
    with _progress(steps, shown=not quiet and os.environ.get("RANK", "0") == "0") as report:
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
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    from thinwire.route.units import format_size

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
