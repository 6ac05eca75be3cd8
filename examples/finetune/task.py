"""What the fine-tuning examples share: their flags, their data and the held-out loss."""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

HELD_OUT = 16  # Sequences.


def argument_parser(description: str, ways: list[str], batch: int = 2) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path)
    parser.add_argument("--with", dest="trainer", choices=ways, default=ways[-1])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--batch", type=int, default=batch, help="sequences per backward pass")
    parser.add_argument("--length", type=int, default=64, help="tokens per sequence")
    parser.add_argument("--lr", type=float, default=1e-4)
    return parser


def last_step(arguments: argparse.Namespace, first: int) -> int:
    """Where a run that has done `first` steps ends: at --stop-at, but within --steps."""
    stop_at = arguments.steps if arguments.stop_at is None else arguments.stop_at
    return int(max(first, min(stop_at, arguments.steps)))


def read_sequences(arguments: argparse.Namespace) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the held-out sequences and the training sequences."""
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    text = " ".join(arguments.text.read_text(encoding="utf-8-sig", errors="replace").split())
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    count = len(tokens) // arguments.length
    if count <= HELD_OUT:
        raise SystemExit(f"{arguments.text} has {len(tokens)} tokens, which is too few")
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    sequences = tokens[: count * arguments.length].view(count, -1)[order]
    return sequences[:HELD_OUT], sequences[HELD_OUT:]


@torch.no_grad()
def held_out_loss(model: Any, held_out: torch.Tensor) -> float:
    return (
        torch.stack([model.eval()(row, labels=row).loss for row in held_out.split(1)]).mean().item()
    )
