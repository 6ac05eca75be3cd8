"""Fine-tunes a language model on a text file, with stock PyTorch or with mpx.

    torchrun --nproc-per-node 2 examples/finetune/finetune.py TEXT --with mpx --output mpx.json

It needs the package transformers, and downloads the model from Hugging Face.
"""

import json
import resource
import statistics
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from task import argument_parser, held_out_loss, read_sequences
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM

import mpx


def mean_over_ranks(value: torch.Tensor) -> float:
    total = value.detach().clone()
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def main() -> None:
    parser = argument_parser(__doc__, ["ddp", "mpx"])
    parser.add_argument("--output", type=Path, help="a JSON file for the results and the losses")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    held_out, training = read_sequences(arguments)
    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model).train()
    torch.manual_seed(rank)

    optimizer: torch.optim.Optimizer
    if arguments.trainer == "ddp":
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
        optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.lr, fused=True)
    else:
        optimizer = mpx.torch.ShardedAdamW(
            model.parameters(), mpx.init(), lr=arguments.lr, max_grad_norm=1.0
        )
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, arguments.steps)

    losses, seconds = [], []
    for step in range(arguments.steps):
        first = (step * ranks + rank) * arguments.batch
        batch = training[torch.arange(first, first + arguments.batch) % len(training)]
        start = time.perf_counter()
        loss = model(batch, labels=batch).loss
        loss.backward()
        if arguments.trainer == "ddp":
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        seconds.append(time.perf_counter() - start)
        losses.append(mean_over_ranks(loss))
        if rank == 0:
            print(f"step {step + 1}: loss {losses[-1]:.4f}, {seconds[-1]:.2f} s", flush=True)

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if isinstance(optimizer, mpx.torch.ShardedAdamW):
        state = optimizer.memory().total
    else:
        state = sum(value.nbytes for each in optimizer.state.values() for value in each.values())
    report = {
        "trainer": arguments.trainer,
        "held_out_loss": held_out_loss(model, held_out),
        "seconds_a_step": statistics.median(seconds),
        "optimizer_bytes": state,
        "peak_resident_bytes": peak,
    }
    if rank == 0:
        print(report)
        if arguments.output:
            arguments.output.write_text(json.dumps(report | {"losses": losses}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
