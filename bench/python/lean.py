"""ShardedAdamW with all lean options beside its defaults: a step's time, and the peak of memory.

torchrun --nproc-per-node 2 bench/python/lean.py
"""

import argparse
import gc
import re
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from peers import random_bf16
from timing import Contender, interleave, say
from torch import Tensor

import mpx

WAYS: dict[str, dict[str, Any]] = {
    "lean": {
        "state": "adaptive8",
        "master": "remainder",
        "grad_shard": "bf16",
        "release_grads": True,
    },
    "adaptive8": {"state": "adaptive8"},
    "compare": {"state": "fp8", "compare_every": 1},
    "fp8": {"state": "fp8"},
}


def stepper(comm: mpx.Communicator, way: str, count: int, tensors: int) -> Contender:
    weights = [torch.nn.Parameter(random_bf16(count // tensors, seed)) for seed in range(tensors)]
    gradients = [
        random_bf16(count // tensors, tensors * (comm.rank + 1) + i) for i in range(tensors)
    ]
    optimizer = mpx.torch.ShardedAdamW(weights, comm, max_grad_norm=1.0, **WAYS[way])

    def prepare() -> None:
        for parameter, gradient in zip(weights, gradients, strict=True):
            parameter.grad = gradient

    return Contender(way, optimizer.step, prepare, lambda: optimizer.memory().total)


def resident(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) << 10


def peak_per_parameter(comm: mpx.Communicator, way: str, width: int) -> float:
    """Over three steps of GPT-2 small's shapes. The backward pass makes gradients and no more."""
    layer = [1, 1, 3 * width, 3, width, 1, 1, 1, 4 * width, 4, 4 * width, 1]
    counts = [rows * width for rows in [50257, 1024, *layer * 12, 1, 1]]
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    weights: list[Tensor] = [
        torch.nn.Parameter(torch.full((count,), 0.02, dtype=torch.bfloat16)) for count in counts
    ]
    optimizer = mpx.torch.ShardedAdamW(weights, comm, max_grad_norm=1.0, **WAYS[way])
    for _ in range(3):
        torch.stack([each.sum() for each in weights]).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    peak = torch.tensor((resident("VmHWM") - before) / sum(counts))
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return peak.item()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--peak", choices=list(WAYS), help="measure this one's memory, not times")
    parser.add_argument("--width", type=int, default=768, help="of the model for --peak")
    parser.add_argument("--parameters", type=int, default=16 << 20)
    parser.add_argument("--rounds", type=int, default=31)
    given = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    comm = mpx.init()
    if given.peak:
        peak_per_parameter(comm, given.peak, width=1)  # PyTorch loads its own code.
        say(way=given.peak, peak=peak_per_parameter(comm, given.peak, given.width))
    else:
        contenders = [stepper(comm, way, given.parameters, 16) for way in WAYS]
        interleave(contenders, given.rounds)
        for each in contenders:
            held = each.held_bytes() * comm.size / given.parameters
            say(way=each.name, ms=each.median() * 1e3, speed=contenders[-1].over(each), held=held)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
