"""Which device a rank of `thinwire train` uses."""

import os

import torch

from thinwire.errors import InputError


def check_device(name: str, local_ranks: int) -> torch.device:
    """The device, if so many ranks of this machine can use it. It takes no memory on a GPU."""
    try:
        device = torch.device(name)
        if device.type != "cuda":
            torch.zeros(1, device=device)
            return device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"cannot use the device {name!r}: {cause}") from None
    count = torch.cuda.device_count()
    if count <= (device.index or 0):
        raise InputError(f"cannot use the device {name!r}: PyTorch sees {count} GPUs here")
    if device.index is None and count < local_ranks:
        raise InputError(
            f"--device cuda gives each of this machine's {local_ranks} ranks its own GPU, and "
            f"PyTorch sees only {count}: start fewer ranks, or share one with --device cuda:0"
        )
    return device


def take_device(name: str) -> torch.device:
    """This rank's device. Plain `cuda` is the GPU that has the number in LOCAL_RANK."""
    local_rank = int(os.environ.get("LOCAL_RANK", "0"))
    device = check_device(name, max(int(os.environ.get("LOCAL_WORLD_SIZE", "1")), local_rank + 1))
    if device.type == "cuda":
        device = torch.device("cuda", local_rank if device.index is None else device.index)
        torch.cuda.set_device(device)  # Or else every rank would also keep a context on GPU 0.
    return device
