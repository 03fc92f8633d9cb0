"""`thinwire probe` and `thinwire relay`, which run on the hosts of a real network."""

import math
import os
from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path

from thinwire.errors import InputError
from thinwire.route.units import format_rate
lazy from thinwire.net.environment import place
lazy from thinwire.rounds.probe import probe_links
lazy from thinwire.rounds.relay import serve, stand_by


def meeting_options(parser: ArgumentParser) -> None:
    """The options of every command that meets other hosts."""
    add = parser.add_argument
    add("--timeout", type=seconds, default=60.0, help="Seconds of silence that lose a peer [60].")
    add("--insecure", action="store_true", help="Do without THINWIRE_KEY.")


def seconds(text: str) -> float:
    if not 0.1 <= float(text) < math.inf:
        raise ArgumentTypeError(f"give 0.1 seconds or more, not {text}")
    return float(text)


def probe_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=Path, default="topology.toml", help="What rank 0 writes [%(default)s].")
    meeting_options(parser)


def relay_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--standby", action="store_true", help="Wait without limit, and leave if not needed.")
    meeting_options(parser)


def probe(out: Path, timeout: float, insecure: bool) -> None:
    """Measure the links between hosts. Start it on each of them with torchrun."""
    rank, workers = place()
    if workers < 2:
        raise InputError(
            "start probe on each host, as in: torchrun --nnodes 3 --node-rank 0 "
            "--master-addr ADDRESS -m thinwire probe"
        )
    if rank == 0 and (out.exists() or not out.parent.is_dir()):
        raise InputError(f"--out must be a new file in a folder that exists, and {out} is not")
    network = probe_links(timeout, insecure)
    if rank > 0:
        return
    out.write_text(network.to_toml(), encoding="utf-8")
    for link in network.links:
        rate, delay = format_rate(link.rate), 1000 * link.latency
        print(f"{link.source} > {link.target}: {rate}, {delay:.1f} ms")
    for limit in network.limits:
        print(f"{limit.name}: {format_rate(limit.rate)} in all")
    for i, a in enumerate(network.workers):
        for b in network.workers[i + 1 :]:
            if (a, b) not in network.link:
                print(f"{a} and {b} cannot talk; their traffic will be relayed")
    print(f"Wrote {out}.")


def relay(timeout: float, insecure: bool, standby: bool) -> None:
    """Be a relay or a server of one run. Set THINWIRE_NODE, MASTER_ADDR and MASTER_PORT."""
    if standby:  # PyTorch would print a stack when the store of a run that never attached closes.
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    (stand_by if standby else serve)(timeout, insecure)
