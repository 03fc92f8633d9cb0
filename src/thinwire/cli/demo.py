"""`thinwire demo`."""

import tempfile
from pathlib import Path
from typing import Annotated

from typer import Option

from thinwire.errors import InputError


def demo(
    out: Annotated[Path, Option(help="The report to write.")] = Path("thinwire-demo.html"),
) -> None:
    """Train a ResNet on 4 workers over slow links, with DDP and with thinwire."""
    from rich.console import Console
    from rich.table import Table

    from thinwire.lab.demo import RATE, RATIO, STEPS, WORKERS, run_method
    from thinwire.lab.emulator import unavailable
    from thinwire.lab.report import write_report
    from thinwire.route.units import format_rate, format_size

    console, obstacle = Console(highlight=False, markup=False), unavailable()
    console.print(f"A ResNet-8 learns handwritten digits: {WORKERS} workers, {STEPS} steps.")
    if obstacle is None:
        console.print(f"The kernel holds each worker's link to {format_rate(RATE)}.")
    else:
        console.print(f"Links cannot be shaped here, so this runs on loopback: {obstacle}")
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
        except InputError as error:
            ending = f"No report was written: {error}."
    console.print(table)
    (our_bytes, our_time), (ddp_bytes, ddp_time) = results
    counted = "on the interface" if obstacle is None else "before TCP's headers"
    console.print(
        f"DDP sent {ddp_bytes / our_bytes:.0f} times the bytes, counted {counted}, and took "
        f"{ddp_time / our_time:.1f} times as long. Start and finish are included."
    )
    console.print(ending)
