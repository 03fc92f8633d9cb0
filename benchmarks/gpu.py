"""A round on a GPU, beside a fused AdamW step, `torch.topk` and PowerSGD's compression at rank 4.

    python benchmarks/gpu.py               # 100M weights at ratio 1,000.
    python benchmarks/gpu.py cpu 64        # The same code on any device, at another width.

A round is that of benchmarks/codec.py. "Elapsed" includes the host's search and coding, and
"device" is the sum of the kernels and copies that the profiler saw.
"""

import statistics
import sys
from collections.abc import Callable

import torch
from codec import Round
from harness import seconds
from torch.profiler import DeviceType, profile

from thinwire.compress.warm import warm_up

RATIO, SETTLING, TURNS, RANK = 1000, 40, 20, 4


def power_sgd(gradients: list[torch.Tensor]) -> Callable[[], None]:
    """Its work with no network, on matrices of one shape in one batch, as PyTorch's hook can."""
    matrices = [gradient for gradient in gradients if gradient.dim() == 2]
    shapes = dict.fromkeys(matrix.shape for matrix in matrices)
    batches = [torch.stack([m for m in matrices if m.shape == shape]) for shape in shapes]
    errors = [torch.zeros_like(batch) for batch in batches]
    factors = [batch.new_empty(len(batch), batch.shape[2], RANK).normal_() for batch in batches]

    def work() -> None:
        for batch, error, q in zip(batches, errors, factors, strict=True):
            error += batch
            p = torch.linalg.qr((error @ q).float()).Q.to(batch)
            torch.bmm(error.mT, p, out=q)
            error -= p @ q.mT

    return work


def timed(work: Callable[[], object], prepare: Callable[[], object], device: str) -> tuple:
    """The medians of the elapsed seconds, the device's seconds, and its kernels and copies."""
    wait = torch.get_device_module(device).synchronize
    elapsed, busy, launches = [], [], []
    for turn in range(SETTLING + TURNS):
        prepare()
        wait()
        if turn < SETTLING or turn % 4:
            elapsed.append(seconds(lambda: (work(), wait())))
            continue
        with profile() as profiler:
            work()
            wait()
        events = [e for e in profiler.events() if e.device_type == DeviceType.CUDA]
        events = [e for e in events if not e.is_user_annotation]
        busy.append(sum(event.time_range.elapsed_us() for event in events) / 1e6)
        launches.append(len(events))
    return tuple(map(statistics.median, (elapsed[SETTLING:], busy, launches)))


def compare(device: str, width: int, dtype: torch.dtype) -> None:
    layer = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    shapes = (layer + [(width,)] * 4) * 8
    weights = [0.02 * torch.randn(shape, dtype=dtype, device=device) for shape in shapes]
    gradients, size = [*map(torch.randn_like, weights)], sum(map(torch.numel, weights))
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient
    optimizer, ours = torch.optim.AdamW(weights, fused=True), Round(weights, "entropy", RATIO)
    flat = torch.cat([gradient.view(-1) for gradient in gradients]).abs()

    def draw() -> None:
        for gradient in gradients:
            gradient.normal_()

    rows = {
        "a round": timed(ours, lambda: (draw(), optimizer.step()), device),
        "fused AdamW": timed(optimizer.step, draw, device),
        "torch.topk": timed(lambda: flat.topk(size // RATIO, sorted=False), draw, device),
        "PowerSGD": timed(power_sgd(gradients), draw, device),
    }
    print(f"\n{size / 1e6:.1f}M weights in {dtype}, on {type(ours.passes).__name__}")
    for name, (elapsed, busy, launches) in rows.items():
        times = f"{1000 * elapsed:7.2f} ms elapsed, {1000 * busy:6.2f} ms on the device"
        print(f"{name:12} {times}, in {launches:.0f} kernels and copies", flush=True)
    (elapsed, busy, _), adam, topk, power = rows.values()
    if adam[1]:
        print(f"A round's device time is {busy / adam[1]:.2f} times AdamW's (target: at most 2).")
    for name, (theirs, _, _), target in (("torch.topk", topk, 5), ("PowerSGD", power, 2)):
        print(f"It is {theirs / elapsed:.2f} times as fast as {name} (target: {target}).")


def main() -> None:
    device, width = [*sys.argv[1:], *["cuda", "1024"][len(sys.argv) - 1 :]]
    if device == "cuda":
        if not torch.cuda.is_available():
            sys.exit("PyTorch finds no CUDA device")
        print(torch.cuda.get_device_name())
    warm_up()
    for dtype in (torch.float32, torch.bfloat16):
        compare(device, int(width), dtype)


if __name__ == "__main__":
    main()
