"""Starts scripts under launchers."""

import os
import socket
import subprocess
import sys

import pytest

MPIEXEC = os.environ["MPX_TEST_MPIEXEC"]
needs_mpi = pytest.mark.skipif(not os.path.exists(MPIEXEC), reason="this build has no MPI")
PYTHON = [sys.executable]
MPIRUN = [MPIEXEC, "-n", "2", sys.executable]
AGENT = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
TORCHRUN = [*AGENT, "--standalone"]
each_launcher = pytest.mark.parametrize(
    "launcher",
    [pytest.param(MPIRUN, marks=needs_mpi), [*TORCHRUN, "--nproc-per-node=2"]],
    ids=["mpirun", "torchrun"],
)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def run_together(script, commands):
    """Each is a launcher with its variables. Returns how they ended, in order."""
    processes = [
        subprocess.Popen(
            [*launcher, script],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | variables,
        )
        for launcher, variables in commands
    ]
    try:
        outputs = [process.communicate(timeout=100) for process in processes]
    finally:
        for process in processes:
            process.terminate()
    return [
        subprocess.CompletedProcess(process.args, process.returncode, *output)
        for process, output in zip(processes, outputs, strict=True)
    ]
