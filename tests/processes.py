"""Ranks as real processes. They fork from a server that has imported PyTorch, so they are cheap."""

import io
import multiprocessing
import os
import socket
import traceback
from multiprocessing.connection import wait

import torch

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["thinwire.sync.attach", "thinwire.sync.register", "tests.loops"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _main(script, rank, env, pipe, args):
    os.environ.update(env)
    torch.set_num_threads(1)
    try:
        result = script(rank, *args)
    except Exception as error:
        traceback.print_exc()
        result = error
    data = io.BytesIO()
    torch.save(result, data)
    pipe.send_bytes(data.getvalue())


def spawn(workers, script, *args, env=None, seconds=120):
    """What `script(rank, *args)` returned or raised on each rank; None for one that was killed."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared |= {"WORLD_SIZE": str(workers), "GLOO_SOCKET_IFNAME": "lo"}
    processes, pipes = [], []
    try:
        for rank in range(workers):
            ours, theirs = _context.Pipe(duplex=False)
            own = shared | {"RANK": str(rank)} | (env(rank) if env else {})
            processes.append(_context.Process(target=_main, args=(script, rank, own, theirs, args)))
            processes[-1].start()
            theirs.close()
            pipes.append(ours)
        results = []
        for pipe in pipes:
            assert wait([pipe], seconds), "a rank hangs"
            try:
                results.append(torch.load(io.BytesIO(pipe.recv_bytes()), weights_only=False))
            except EOFError:
                results.append(None)
        for process in processes:
            process.join(30)
            assert not process.is_alive(), "a rank does not exit"
        return results
    finally:
        for process in processes:
            process.kill()


def succeeded(results):
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results
