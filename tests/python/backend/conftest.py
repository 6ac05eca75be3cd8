"""Every rank of a torchrun runs these tests, in the same order, on the backend "mpx"."""

import sys
from datetime import timedelta

import pytest
import torch.distributed as dist

if "mpx" not in sys.modules:  # PyTorch must find the backend by itself.
    dist.init_process_group("mpx", timeout=timedelta(seconds=120))


@pytest.fixture(scope="session", autouse=True)
def world():
    assert dist.get_backend() == "mpx"
    yield
    dist.destroy_process_group()


@pytest.fixture(scope="session")
def gloo():
    return dist.new_group(backend="gloo")


@pytest.fixture
def rank():
    return dist.get_rank()


@pytest.fixture
def size():
    return dist.get_world_size()
