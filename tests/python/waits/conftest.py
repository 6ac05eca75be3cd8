"""The ranks are forked, since each would take seconds to import PyTorch."""

import multiprocessing
import time
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch._dynamo  # noqa: F401
import torch.distributed as dist

FORK = multiprocessing.get_context("fork")


@pytest.fixture
def ranks(tmp_path):
    """Runs each function as a rank with a default group, and returns what they return or raise.

    A rank that dies, hangs or fails a pytest.raises gives None, so None proves nothing.
    """

    def start(*bodies, limit=timedelta(seconds=60)):
        def run(rank, results):
            dist.init_process_group("gloo", f"file://{tmp_path}/store", limit, len(bodies), rank)
            try:
                results.send(bodies[rank]())
            except Exception as error:
                results.send(error)
            time.sleep(60)

        pipes = [FORK.Pipe(duplex=False) for _ in bodies]
        processes = [FORK.Process(target=run, args=(r, pipes[r][1])) for r in range(len(bodies))]
        for process in processes:
            process.start()
        try:
            return [
                pipe.recv() if pipe in wait([pipe, process.sentinel], 60) else None
                for (pipe, _), process in zip(pipes, processes, strict=True)
            ]
        finally:
            for process in processes:
                process.kill()
                process.join()

    return start
