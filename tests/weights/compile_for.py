"""Compiles every launch of the CUDA back end for GPUs that need not be there.

python -m tests.weights.compile_for 75 87 90
"""

import re
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from thinwire.compress.entries import Blocks, Entries
from thinwire.weights.backends.cuda import TritonPasses
from thinwire.weights.backends.staging import Staging


def compile_for(capability):
    """The PTX of each variant that the passes launch, on models of two sizes."""
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    variants, run = {}, JITFunction.run

    def compile_only(kernel, *args, **kwargs):
        compiled = run(kernel, *args, **kwargs | {"warmup": True})
        assert compiled.asm["cubin"]
        variants[compiled.hash] = compiled.asm["ptx"]

    with (
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(Staging, "download", lambda _, t: np.zeros(t.nbytes, np.uint8)),
    ):
        for size, dtype in ((1, torch.float32), (4099, torch.bfloat16)):
            passes, blocks = TritonPasses([torch.zeros(size, dtype=dtype)]), Blocks.whole([size])
            passes.edited(), passes.checksum(), passes.show([0])
            passes.accumulate(np.zeros((1, 4), np.float32))
            passes.residual.gather(np.ones(1), size, 0.0)
            dense = np.ones(size, np.float32)
            entries = Entries(blocks.tensor, np.arange(2), np.zeros(1, np.int32), dense[:1])
            for write in passes.add([(entries, 1), (dense, 0.5)], blocks, shared=True):
                write()
            for write in passes.drain(blocks, dense):
                write()
    return list(variants.values())


if __name__ == "__main__":
    for capability in sys.argv[1:]:
        programs = compile_for(int(capability))
        # Without a rounding mode, the assembler too may fuse a product and a sum.
        loose = re.findall(
            r"\b(?:fma\.|mad\.f|(?:mul|add)\.f32|\w+(?:\.rn)?\.ftz)", "".join(programs)
        )
        print(f"sm_{capability}: {len(programs)} kernels, {len(loose)} inexact instructions")
