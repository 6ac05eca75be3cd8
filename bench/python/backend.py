"""The backend beside Gloo, and mpx.torch.AdamW beside fused AdamW, with one thread per rank.

torchrun --nproc-per-node 2 bench/python/backend.py
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from peers import random_bf16
from timing import Contender, interleave, say
from torch import Tensor

import mpx

Call = Callable[[Any], object]  # It takes the group.


def calls_in_sample(kib: int) -> int:
    return min(max((32 << 10) // kib, 2), 50)


def race(name: str, kib: int, call: Call, groups: list[Any], rounds: int, *more: Contender) -> None:
    ours, gloo = (Contender("", partial(call, group)) for group in groups)
    for own in more:
        ours.prepare = gloo.prepare = own.prepare
    interleave([ours, gloo, *more], rounds, calls_in_sample(kib))
    extra = {"us_over_own": ours.beyond(more[0]) * 1e6} if more else {}
    say(operation=name, size=kib << 10, us=ours.median() * 1e6, speed=gloo.over(ours), **extra)


def compare_collectives(groups: list[Any], kib: int, comm: mpx.Communicator, rounds: int) -> None:
    start = random_bf16(kib << 9, comm.rank) * 2**-60  # It stays finite for all of a sample.
    whole = start.clone()
    part, other = whole.chunk(comm.size)[0].clone(), whole.clone()
    own = Contender("mpx", partial(comm.allreduce, whole), partial(whole.copy_, start))
    race("all_reduce", kib, lambda g: dist.all_reduce(whole, group=g), groups, rounds, own)
    if kib >= 1024:
        scatter, gather = dist.reduce_scatter_tensor, dist.all_gather_into_tensor
        race("reduce_scatter_tensor", kib, lambda g: scatter(part, whole, group=g), groups, rounds)
        race("all_gather_into_tensor", kib, lambda g: gather(other, part, group=g), groups, rounds)


def compare_passed(groups: list[Any], kib: int, rounds: int) -> None:
    sent, received = torch.zeros(2, kib << 7, dtype=torch.int64)
    rank, size = dist.get_rank(), dist.get_world_size()

    def exchange(group: Any) -> None:
        sending = dist.isend(sent, (rank + 1) % size, group)
        dist.recv(received, (rank - 1) % size, group)
        assert sending is not None and sending.wait()

    race("int64 all_reduce", kib, lambda g: dist.all_reduce(sent, group=g), groups, rounds)
    race(
        "all_to_all", kib, lambda g: dist.all_to_all_single(received, sent, group=g), groups, rounds
    )
    race("isend and recv", kib, exchange, groups, rounds)


def compare_adamw(count: int, tensors: int, rounds: int) -> None:
    def parameters(dtype: torch.dtype) -> list[Tensor]:
        made: list[Tensor] = []
        for seed in range(tensors):
            made.append(torch.nn.Parameter(random_bf16(count // tensors, seed).to(dtype)))
            made[-1].grad = random_bf16(count // tensors, seed + tensors).to(dtype)
        return made

    ours = mpx.torch.AdamW(parameters(torch.bfloat16))
    narrow, masters = parameters(torch.bfloat16), parameters(torch.float32)
    fused = torch.optim.AdamW(masters, fused=True)
    gradients: Any = [[p.grad for p in each] for each in (masters, narrow)]

    @torch.no_grad()
    def with_masters() -> None:
        torch._foreach_copy_(*gradients)
        fused.step()
        torch._foreach_copy_(narrow, masters)

    own, stock = Contender("mpx", ours.step), Contender("fused", with_masters)
    interleave([own, stock], rounds, calls=3)
    held = sum(kept.nbytes for state in ours.state.values() for kept in state.values())
    say(
        optimizer="mpx.torch.AdamW",
        ms=own.median() * 1e3,
        speed=stock.over(own),
        bytes_per_parameter=held / count,
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    sizes = [4**power for power in range(9)]
    parser.add_argument("--sizes", type=int, nargs="*", default=sizes, help="in KiB")
    parser.add_argument("--parameters", type=int, default=16 << 20)
    parser.add_argument("--rounds", type=int, default=15)
    given = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    groups, comm = [dist.new_group(backend=name) for name in ("mpx", "gloo")], mpx.init()
    for kib in given.sizes:
        compare_collectives(groups, kib, comm, given.rounds)
    for kib in given.sizes[::2]:
        compare_passed(groups, kib, given.rounds)
    compare_adamw(given.parameters, 16, given.rounds)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
