"""Fine-tunes a language model in bf16 with the leanest ShardedAdamW, in micro-batches.

    torchrun --nproc-per-node 4 examples/finetune/micro_batches.py TEXT --with exact --stop-at 20
    torchrun --nproc-per-node 2 examples/finetune/micro_batches.py TEXT --with exact
    mpx-checkpoint export lean model.safetensors

`exact` keeps the reduced gradients in fp32, and so ends with the same bits on 1, 2 or 4 ranks.
`fp32` is the optimizer with nothing left out. It resumes from the checkpoint if there is one.
"""

from pathlib import Path
from typing import Any

import torch
from task import argument_parser, held_out_loss, last_step, read_sequences
from transformers import AutoModelForCausalLM

import mpx

EXACT = {"state": "adaptive8", "master": "remainder", "release_grads": True}
WAYS: dict[str, dict[str, Any]] = {
    "fp32": {"state": "fp32"},
    "exact": EXACT,
    "lean": EXACT | {"grad_shard": "bf16"},
}


def main() -> None:
    parser = argument_parser(__doc__, list(WAYS), batch=1)
    parser.add_argument("--micro-batches", type=int, default=4, help="per step, over all ranks")
    parser.add_argument("--checkpoint", type=Path, default=Path("lean"), help="a folder")
    parser.add_argument("--stop-at", type=int, help="a step after which to stop")
    arguments = parser.parse_args()
    comm, pieces = mpx.init(), arguments.micro_batches
    if pieces < 1 or pieces % comm.size != 0:
        parser.error("--micro-batches must be a multiple of the ranks")
    torch.set_num_threads(1)  # PyTorch's own sums may depend on the number.
    held_out, training = read_sequences(arguments)
    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model).bfloat16().train()
    optimizer = mpx.torch.ShardedAdamW(
        model.named_parameters(), comm, max_grad_norm=1.0, **WAYS[arguments.trainer]
    )
    step = 0
    if (arguments.checkpoint / "manifest.json").exists():
        step = optimizer.load_checkpoint(arguments.checkpoint, model=model)

    while step < last_step(arguments, step):
        for piece in range(step * pieces + comm.rank, (step + 1) * pieces, comm.size):
            torch.manual_seed(piece)  # For dropout.
            rows = torch.arange(piece * arguments.batch, (piece + 1) * arguments.batch)
            batch = training[rows % len(training)]
            model(batch, labels=batch).loss.backward()
            optimizer.accumulate()
        optimizer.param_groups[0]["lr"] = arguments.lr * (1 - step / arguments.steps)
        optimizer.step()
        step += 1

    optimizer.save_checkpoint(arguments.checkpoint, extra=step, model=model)
    if comm.rank == 0:
        print(f"after step {step}, held-out loss: {held_out_loss(model.float(), held_out):.4f}")


if __name__ == "__main__":
    main()
