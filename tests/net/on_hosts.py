"""Runs on three emulated hosts, and writes what each scene found to a file for each rank."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import thinwire
from tests.loops import fit, flat, loss_of, mlp, sgd
from thinwire.lab.train import interface_bytes
from thinwire.rounds.probe import probe_links

RANK = int(os.environ["RANK"])
NOWHERE = {"THINWIRE_ADDRESS": "127.0.0.1:1"}  # Whoever dials it is refused by its own host.


def train(env=None, loss=loss_of, **options):
    model, before = mlp(), interface_bytes()
    optimizer = sgd(model)
    try:
        with (
            mock.patch.dict(os.environ, env or {}),
            thinwire.attach(model, optimizer, ratio=2, **options) as sync,
        ):
            fit(model, optimizer, RANK, 10, loss)
    except thinwire.ThinwireError as error:
        return {"error": str(error)}
    return {
        "sum": flat(model).double().sum().item(),
        "reported": sync.stats()["bytes_sent"],
        "counted": interface_bytes() - before,
    }


def with_outage(model, rank, step):
    if (rank, step) == (2, 4):
        subprocess.run(["ip", "link", "set", "eth0", "down"], check=True)
        time.sleep(4)
        subprocess.run(["ip", "link", "set", "eth0", "up"], check=True)
    return loss_of(model, rank, step)


found = {
    "plain": train(),
    "behind NAT": train(NOWHERE if RANK == 0 else {"THINWIRE_PORT": "7000"}),
    "pair apart": train(NOWHERE if RANK > 0 else {}),
    "master named as loopback": train({"MASTER_ADDR": "127.0.0.1"} if RANK == 0 else {}),
    "master unknown": train({"MASTER_ADDR": "no-such-host.invalid"}),
    "no key": train({"THINWIRE_KEY": ""}),
    "insecure": train({"THINWIRE_KEY": ""}, insecure=True),
    "outage": train(loss=with_outage, timeout=8),
    "rates": {f"{k.source}>{k.target}": k.rate for k in probe_links(60, False).links},
}
Path(sys.argv[1], f"{RANK}.json").write_text(json.dumps(found))
