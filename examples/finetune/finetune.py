"""Fine-tunes a language model on a text file, with stock PyTorch or with mpx.

    torchrun --nproc-per-node 2 examples/finetune/finetune.py TEXT --with mpx --output mpx.json

It needs the package transformers, and downloads the model from Hugging Face.
"""

import argparse
import json
import resource
import statistics
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

import mpx

HELD_OUT = 16  # Sequences.


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path)
    parser.add_argument("--with", dest="trainer", choices=["ddp", "mpx"], default="mpx")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--batch", type=int, default=2, help="sequences a rank")
    parser.add_argument("--length", type=int, default=64, help="tokens a sequence")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--output", type=Path, help="a JSON file for plot.py")
    return parser.parse_args()


def read_sequences(arguments: argparse.Namespace) -> torch.Tensor:
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    text = " ".join(arguments.text.read_text(encoding="utf-8-sig", errors="replace").split())
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    count = len(tokens) // arguments.length
    if count <= HELD_OUT:
        raise SystemExit(f"{arguments.text} has {len(tokens)} tokens, which is too few")
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    return tokens[: count * arguments.length].view(count, -1)[order]


def mean_over_ranks(value: torch.Tensor) -> float:
    total = value.detach().clone()
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def main() -> None:
    arguments = parse_arguments()
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    sequences = read_sequences(arguments)
    held_out, training = sequences[:HELD_OUT], sequences[HELD_OUT:]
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
    with torch.no_grad():
        final = torch.stack([model.eval()(row, labels=row).loss for row in held_out.split(1)])
    if isinstance(optimizer, mpx.torch.ShardedAdamW):
        state = optimizer.memory().total
    else:
        state = sum(value.nbytes for each in optimizer.state.values() for value in each.values())
    report = {
        "trainer": arguments.trainer,
        "held_out_loss": final.mean().item(),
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
