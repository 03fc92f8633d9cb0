"""Copies between the host and a GPU, through pinned memory, and what the host waits for them."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from thinwire.compress.entries import starts_of

_ALIGNMENT = 16  # Triton would compile anew for a pointer that is less aligned.


def carved(sizes: Sequence[int]) -> tuple[list[slice], int]:
    """Aligned places in one buffer for arrays of so many bytes, and the buffer's size."""
    starts = starts_of([size + -size % _ALIGNMENT for size in sizes]).tolist()
    return [slice(at, at + size) for at, size in zip(starts, sizes, strict=False)], starts[-1]


class Staging:
    """Everything is queued on the device's current stream. Only `download` waits.

    PyTorch keeps pinned buffers for reuse, and hands none out while a copy still needs it.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self._cuda = device, device.type == "cuda"
        self.queued_seconds = 0.0
        self._began: tuple[float, Any] = 0.0, None

    def _event(self) -> Any:
        if not self._cuda:  # In Triton's interpreter, all work is done at once.
            return None
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.device))
        return event

    def _pinned(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self._cuda)

    def upload(self, *arrays: np.ndarray | list[np.ndarray]) -> list[torch.Tensor]:
        """Begin a pass, with one copy of all these arrays. Those in a list are joined."""
        lists = [each if isinstance(each, list) else [each.reshape(-1)] for each in arrays]
        places, size = carved([sum(array.nbytes for array in each) for each in lists])
        pinned, types = self._pinned(size), []
        for place, each in zip(places, lists, strict=True):
            joined = np.concatenate(each, out=pinned.numpy()[place].view(each[0].dtype))
            types.append(getattr(torch, joined.dtype.name))
        self._began = time.perf_counter(), self._event()
        there = pinned.to(self.device, non_blocking=True, copy=True)
        return [there[place].view(dtype) for place, dtype in zip(places, types, strict=True)]

    def launch(self, kernel: Any, programs: int, *args: Any) -> None:
        with torch.cuda.device(self.device if self._cuda else -1):
            kernel[(programs,)](*args, enable_fp_fusion=False, num_warps=8)

    def download(self, tensor: torch.Tensor) -> np.ndarray:
        """End a pass, with the bytes of its result."""
        pinned = self._pinned(tensor.nbytes)
        pinned.copy_(tensor.view(torch.uint8), non_blocking=True)
        if (done := self._event()) is not None:
            done.synchronize()
            since, first = self._began
            own = first.elapsed_time(done) / 1000
            # The rest of the time, the device had not yet come to this pass.
            self.queued_seconds += max(time.perf_counter() - since - own, 0.0)
        return pinned.numpy()
