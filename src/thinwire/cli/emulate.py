"""`thinwire emulate`."""

from pathlib import Path
from typing import Annotated

import typer


def emulate(
    command: Annotated[list[str], typer.Argument(help="What each worker runs.")],
    workers: Annotated[int | None, typer.Option(help="How many workers.  [default: 4]")] = None,
    link: Annotated[
        str | None, typer.Option(metavar="RATE", help="Each worker's link.  [default: 10mbit]")
    ] = None,
    uplink: Annotated[
        str | None, typer.Option(metavar="RATE", help="What each worker can send, if not --link.")
    ] = None,
    downlink: Annotated[
        str | None, typer.Option(metavar="RATE", help="What each can receive, if not --link.")
    ] = None,
    delay: Annotated[
        str | None, typer.Option(metavar="TIME", help="One way, host to host, such as 50ms.")
    ] = None,
    topology: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Build this network instead.")
    ] = None,
) -> None:
    """Run any script over slow links, on this machine.

    For example: thinwire emulate --workers 4 --link 10mbit -- python train.py
    """
    from thinwire.errors import InputError
    from thinwire.lab import emulator
    from thinwire.route.topology import Topology
    from thinwire.route.units import parse_duration, parse_rate

    if topology is None:
        both = parse_rate("10mbit" if link is None else link)
        network = emulator.switched(
            4 if workers is None else workers,
            both if uplink is None else parse_rate(uplink),
            both if downlink is None else parse_rate(downlink),
            0.0 if delay is None else parse_duration(delay),
        )
    else:
        links = {"--link": link, "--uplink": uplink, "--downlink": downlink, "--delay": delay}
        if given := [option for option, value in links.items() if value is not None]:
            raise InputError(f"--topology describes the links already: leave out {given[0]}")
        network = Topology.read(topology)
        if workers not in (None, len(network.workers)):
            raise InputError(f"{topology} has {len(network.workers)} workers, not {workers}")
    raise typer.Exit(emulator.emulate(network, command))
