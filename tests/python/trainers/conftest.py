"""Both ranks of a torchrun run these tests, in the same order, under mpx.run."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch.distributed as dist

os.environ.update(ACCELERATE_USE_CPU="true", HF_HUB_OFFLINE="1")


@pytest.fixture(scope="session", autouse=True)
def world():
    """Accelerate makes the group, and insists on Gloo."""
    from accelerate import PartialState

    PartialState(cpu=True)
    assert dist.get_backend() == "mpx"


@pytest.fixture
def folder():
    names = [tempfile.mkdtemp() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(names)
    yield Path(names[0])
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(names[0])
