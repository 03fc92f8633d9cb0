"""`thinwire emulate`."""

import sys
from argparse import REMAINDER, ArgumentParser
from pathlib import Path

from thinwire.errors import InputError
from thinwire.route.units import parse_duration, parse_rate
lazy from thinwire.lab import emulator
lazy from thinwire.route.topology import Topology


def emulate_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--workers", type=int, metavar="N", help="How many workers [4].")
    add("--link", metavar="RATE", help="Each worker's link [10mbit].")
    add("--uplink", metavar="RATE", help="What each worker can send, if not --link.")
    add("--downlink", metavar="RATE", help="What each can receive, if not --link.")
    add("--delay", metavar="TIME", help="One way, host to host, such as 50ms.")
    add("--topology", type=Path, metavar="FILE", help="Build this network instead.")
    add("command", nargs=REMAINDER, help="What each worker runs.")


def emulate(
    command: list[str],
    workers: int | None,
    link: str | None,
    uplink: str | None,
    downlink: str | None,
    delay: str | None,
    topology: Path | None,
) -> None:
    """Run any script over slow links, on this machine. Needs Linux.

    For example: thinwire emulate --workers 4 --link 10mbit -- python train.py
    """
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
    sys.exit(emulator.emulate(network, command[1:] if command[:1] == ["--"] else command))
