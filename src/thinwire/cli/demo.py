"""`thinwire demo`."""

import tempfile
from argparse import ArgumentParser
from pathlib import Path

lazy from rich.console import Console
lazy from rich.table import Table

from thinwire.errors import InputError, MissingExtra, require_extra
from thinwire.route.units import format_rate, format_size
lazy from thinwire.lab.demo import RATE, RATIO, STEPS, WORKERS, run_method
lazy from thinwire.lab.emulator import unavailable
lazy from thinwire.lab.report import write_report
lazy from thinwire.lab.train import warm_up


def demo_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=Path, default="thinwire-demo.html", help="The report [%(default)s].")


def demo(out: Path) -> None:
    """Train a ResNet on 4 workers over slow links, with DDP and with thinwire."""
    require_extra("lab", "rich", "sklearn")
    console, obstacle = Console(highlight=False, markup=False), unavailable()
    console.print(f"A ResNet-8 learns handwritten digits: {WORKERS} workers, {STEPS} steps.")
    if obstacle is None:
        console.print(f"The kernel holds each worker's link to {format_rate(RATE)}.")
    else:
        console.print(f"Links cannot be shaped here, so this runs on loopback: {obstacle}")
    console.print("Compiling thinwire's kernels, which only a first run needs to do ...")
    warm_up()  # Here, so that no rank's clock runs while it waits for a peer's compiler.
    table, results = Table("method", "test accuracy", "sent by one worker", "time"), []
    with tempfile.TemporaryDirectory() as scratch:
        for method, label in (("thinwire", f"thinwire, ratio={RATIO}"), ("ddp", "dense DDP")):
            console.print(f"Training with {label} ...")
            result = run_method(method, Path(scratch, method), shaped=obstacle is None)
            sent, seconds = result.get("interface_bytes", result["bytes_sent"]), result["seconds"]
            table.add_row(label, f"{result['accuracy']:.1%}", format_size(sent), f"{seconds:.1f} s")
            results.append((sent, seconds))
        try:
            write_report([Path(scratch, "thinwire"), Path(scratch, "ddp")], out)
            ending = f"The report is in {out}."
        except (InputError, MissingExtra) as error:
            ending = f"No report was written: {error}."
    console.print(table)
    (our_bytes, our_time), (ddp_bytes, ddp_time) = results
    counted = "on the interface" if obstacle is None else "before TCP's headers"
    console.print(
        f"DDP sent {ddp_bytes / our_bytes:.0f} times the bytes, counted {counted}, and took "
        f"{ddp_time / our_time:.1f} times as long. Meeting and finishing are included; "
        "imports and compiling are not."
    )
    console.print(ending)
