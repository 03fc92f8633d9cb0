"""What the frameworks' test scripts measure, on one rank."""

import os
import socket
import struct
import sys
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
import torch.distributed as dist

from thinwire.hooks.gate import Awaited
from thinwire.weights.pieces import checksum

RANK, FOLDER = int(os.environ.get("RANK", 0)), Path(sys.argv[1])
OPTIONS = {"ratio": 100, "timeout": 30, "stall_timeout": 60}
_BYTES_RECEIVED = 128  # Its offset in Linux's struct tcp_info.


def connections():
    """The bytes that the kernel has received on each of this process's TCP sockets."""
    received = {}
    for path in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if (name := str(path.readlink())).startswith("socket:"):
                with socket.fromfd(int(path.name), socket.AF_INET, socket.SOCK_STREAM) as copy:
                    info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
                received[name] = struct.unpack_from("Q", info, _BYTES_RECEIVED)[0]
    return received


def collectives():
    return dist.group.WORLD._get_sequence_number_for_group() if dist.is_initialized() else 0


@contextmanager
def watched(report):
    """Report the warnings, and the bytes on the sockets that outlive the block: gloo's."""
    before = connections()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield report
    report["warnings"] = [str(each.message) for each in caught]
    report["gloo_bytes"] = sum(n - before.get(name, 0) for name, n in connections().items())


def before_forward(model, report):
    """Note what the framework has done since the last step."""
    report.setdefault("gated", []).append(sum(type(p) is Awaited for p in model.parameters()))
    report.setdefault("collectives", []).append(collectives())


def weights(model):
    return checksum(model.parameters())


def shared(model):
    state = model.state_dict()
    return checksum(state[name] for name, _ in model.named_parameters())


def flat(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()])


class Average:
    """The usual hand-written moving average of a model, which is swapped in to be scored."""

    def __init__(self, model):
        self.model, self.means = model, [p.detach().clone() for p in model.parameters()]

    def update(self):
        for mean, p in zip(self.means, self.model.parameters(), strict=True):
            mean.lerp_(p.detach(), 0.2)

    def swap(self):
        for mean, p in zip(self.means, self.model.parameters(), strict=True):
            kept = p.detach().clone()
            p.data.copy_(mean)
            mean.copy_(kept)


def ending(model, sync):
    return {
        "state": checksum(model.state_dict().values()),
        "weights": {name: p.detach().clone() for name, p in model.named_parameters()},
        "dense_bytes": 4 * sum(p.numel() for p in model.parameters()),
        "stats": sync.stats(detail=False),
    }


def write(reports):
    torch.save(reports, FOLDER / f"report-{RANK}.pt")
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
