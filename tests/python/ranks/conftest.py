"""Every rank of a torchrun or an mpirun runs these tests, in the same order."""

import os
import shutil
import tempfile
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch.distributed as dist

import mpx


def shared_folder(comm):
    name = np.zeros(512, np.uint8)
    if comm.rank == 0:
        made = tempfile.mkdtemp().encode()
        name[: len(made)] = list(made)
    comm.broadcast(name)
    return Path(name.tobytes().rstrip(b"\0").decode())


@pytest.fixture(scope="session")
def comm():
    """Also starts PyTorch's own process group, which the references use."""
    limit = timedelta(seconds=120)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        dist.init_process_group("gloo", timeout=limit)
        yield mpx.init()
    else:
        over_mpi = mpx.init()
        folder = shared_folder(over_mpi)
        store = f"file://{folder}/store"
        dist.init_process_group("gloo", store, limit, over_mpi.size, over_mpi.rank)
        yield over_mpi
        dist.barrier()
        if over_mpi.rank == 0:
            shutil.rmtree(folder)
    dist.destroy_process_group()


@pytest.fixture
def folder(comm):
    path = shared_folder(comm)
    yield path
    comm.barrier()
    if comm.rank == 0:
        shutil.rmtree(path)
