"""`thinwire probe` and `thinwire relay`, which run on the hosts of a real network."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from thinwire.errors import InputError

Timeout = Annotated[float, Option(min=0.1, help="Seconds of silence before a peer is lost.")]
Insecure = Annotated[bool, Option("--insecure", help="Do without THINWIRE_KEY.")]


def probe(
    out: Annotated[Path, Option(help="The topology file that rank 0 writes.")] = Path(
        "topology.toml"
    ),
    timeout: Timeout = 60.0,
    insecure: Insecure = False,
) -> None:
    """Measure the links between hosts. Start it on each of them with torchrun."""
    from thinwire.net.environment import place
    from thinwire.rounds.probe import survey
    from thinwire.route.units import format_rate

    rank, workers = place()
    if workers < 2:
        raise InputError(
            "start probe on each host, as in: torchrun --nnodes 3 --node-rank 0 "
            "--master-addr ADDRESS -m thinwire probe"
        )
    if rank == 0 and (out.exists() or not out.parent.is_dir()):
        raise InputError(f"--out must be a new file in a folder that exists, and {out} is not")
    network = survey(timeout, insecure)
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


def relay(
    timeout: Timeout = 60.0,
    insecure: Insecure = False,
    standby: Annotated[
        bool, Option("--standby", help="Wait without limit, and leave if not needed.")
    ] = False,
) -> None:
    """Be a relay or a server of one run. Set THINWIRE_NODE, MASTER_ADDR and MASTER_PORT."""
    if standby:  # PyTorch would print a stack when the store of a run that never attached closes.
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    from thinwire.rounds.relay import serve, stand_by

    (stand_by if standby else serve)(timeout, insecure)
