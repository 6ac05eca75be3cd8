"""mpx from Python beside Gloo and PyTorch's optimizers, on the CPU with one thread per rank.

    torchrun --nproc-per-node 2 bench/python/peers.py

Each result is a line of JSON, whose `speed` is the peer's time over mpx's. A peer that is not
installed, or does not run on a CPU, is named and left out.
"""

import argparse
import functools

import steps
import torch
import torch.distributed as dist
from timing import Contender, interleave, say

import mpx


def random_bf16(count: int, seed: int) -> torch.Tensor:
    return torch.randn(count, generator=torch.Generator().manual_seed(seed)).bfloat16()


def mebibytes(text: str) -> float:
    return int(text[:-1]) / 1024 if text.upper().endswith("K") else int(text)


def compare_allreduce(comm: mpx.Communicator, sizes: list[float], rounds: int) -> None:
    for mib in sizes:
        start = random_bf16(int(mib * 2**19), comm.rank)
        tensor = start.clone()
        refill = functools.partial(tensor.copy_, start)
        ours = Contender(
            "mpx", functools.partial(lambda t: comm.allreduce(t).found_inf(), tensor), refill
        )
        gloo = Contender("Gloo", functools.partial(dist.all_reduce, tensor), refill)
        interleave([ours, gloo], rounds, calls=min(max(int(32 / mib), 2), 32))
        say(size=int(mib * 2**20), ms=ours.median() * 1e3, speed=gloo.over(ours))


def compare_steps(comm: mpx.Communicator, count: int, tensors: int, rounds: int) -> None:
    weights = random_bf16(count, comm.size)
    gradients = random_bf16(count, comm.rank) * steps.LOSS_SCALE
    contenders = [steps.with_mpx(comm, weights, gradients, tensors)]
    for name, make in steps.PEERS.items():
        try:
            peer = steps.with_pytorch(name, make, weights, gradients, tensors)
            peer.run()
        except Exception as error:
            say(left_out=name, why=f"{type(error).__name__}: {str(error).splitlines()[0]}")
        else:
            contenders.append(peer)
    interleave(contenders, rounds)
    for each in contenders:
        held = torch.tensor(each.held_bytes())
        dist.all_reduce(held, dist.ReduceOp.MAX)
        speed = each.over(contenders[0])
        say(optimizer=each.name, ms=each.median() * 1e3, speed=speed, bytes=held.item())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--sizes",
        type=mebibytes,
        nargs="*",
        default=[1, 2, 4, 8, 16, 32, 64],
        help="of the allreduce, in MiB or such as 64K",
    )
    parser.add_argument("--parameters", type=int, default=16 << 20, help="0 leaves the steps out")
    parser.add_argument("--tensors", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    comm = mpx.init()
    say(ranks=comm.size, torch=torch.__version__, mpx=mpx.__version__)
    compare_allreduce(comm, arguments.sizes, arguments.rounds)
    if arguments.parameters:
        compare_steps(comm, arguments.parameters, arguments.tensors, arguments.rounds)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
