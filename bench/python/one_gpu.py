"""A whole step on GPT-2 small's shapes on one GPU, beside PyTorch's fused AdamW with clipping."""

import argparse
import functools
from collections.abc import Callable

import torch
import torch.distributed as dist
from timing import Contender, interleave
from torch import Tensor

import mpx

STEPS_IN_SAMPLE = 10


def gpt2(width: int, device: str) -> list[Tensor]:
    """fp32 parameters with their gradients. The real width is 768."""
    layer = [1, 1, 3 * width, 3, width, 1, 1, 1, 4 * width, 4, 4 * width, 1]
    parameters: list[Tensor] = []
    for rows in [50257, 1024, *layer * 12, 1, 1]:
        parameters.append(torch.nn.Parameter(torch.randn(rows, width, device=device)))
        parameters[-1].grad = torch.randn(rows, width, device=device)
    return parameters


def with_pytorch(parameters: list[Tensor], capturable: bool) -> Callable[[], object]:
    optimizer = torch.optim.AdamW(parameters, fused=True, capturable=capturable)

    def step() -> None:
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()

    return step


def as_graph(step: Callable[[], object]) -> Callable[[], object]:
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return lambda _keeps=step: graph.replay()  # type: ignore[misc]


def sample(step: Callable[[], object], device: str) -> None:
    for _ in range(STEPS_IN_SAMPLE):
        step()
    torch.get_device_module(device).synchronize()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--rounds", type=int, default=15)
    given = parser.parse_args()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    comm = mpx.init_single(device=given.device)
    model = functools.partial(gpt2, given.width, given.device)

    def with_mpx(state: str, capturable: bool) -> Callable[[], object]:
        return mpx.torch.ShardedAdamW(
            model(), comm, state=state, max_grad_norm=1.0, capturable=capturable
        ).step

    steps = {"fused AdamW": with_pytorch(model(), False)}
    if given.device != "cpu":
        steps["fused AdamW, graph"] = as_graph(with_pytorch(model(), True))
    for state in ("fp8", "fp32"):
        steps[f"mpx, {state} state"] = with_mpx(state, False)
        steps[f"mpx, {state} state, capturable"] = with_mpx(state, True)
        if given.device != "cpu":
            steps[f"mpx, {state} state, graph"] = as_graph(with_mpx(state, True))

    contenders = [
        Contender(name, functools.partial(sample, step, given.device))
        for name, step in steps.items()
    ]
    interleave(contenders, given.rounds)
    best = min((c for c in contenders if c.name.startswith("fused")), key=Contender.median)
    print(f"# The median time of a step, and the time of '{best.name}' over it")
    for contender in contenders:
        milliseconds = contender.median() / STEPS_IN_SAMPLE * 1e3
        print(f"{contender.name:30} {milliseconds:8.2f} ms  {best.over(contender):.2f}x")


if __name__ == "__main__":
    main()
