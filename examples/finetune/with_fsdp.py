"""Fine-tunes a language model under FSDP2, stock or on mpx's backend with mpx.torch.AdamW.

    torchrun --nproc-per-node 2 examples/finetune/with_fsdp.py TEXT --batch 3 --stop-at 30
    torchrun --nproc-per-node 3 examples/finetune/with_fsdp.py TEXT --batch 2

It resumes from the checkpoint if there is one, on any number of ranks.
"""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from task import argument_parser, held_out_loss, last_step, read_sequences
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

import mpx


def main() -> None:
    parser = argument_parser(__doc__, ["stock", "mpx"])
    parser.add_argument("--checkpoint", type=Path, default=Path("sharded"), help="a folder")
    parser.add_argument("--stop-at", type=int, help="a step after which to save and stop")
    arguments = parser.parse_args()
    with_mpx = arguments.trainer == "mpx"
    dist.init_process_group("mpx" if with_mpx else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    held_out, training = read_sequences(arguments)

    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model).train()
    mesh = init_device_mesh("cpu", (ranks,))
    blocks = [m for m in model.modules() if type(m).__name__ in model._no_split_modules]
    for module in [*blocks, model]:
        fully_shard(module, mesh=mesh)
    optimizer = (mpx.torch.AdamW if with_mpx else torch.optim.AdamW)(model.parameters())

    def state(step: int) -> dict[str, Any]:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "step": step}

    first = 0
    if arguments.checkpoint.exists():
        dcp.load(saved := state(0), checkpoint_id=arguments.checkpoint)
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
        first = saved["step"]

    last = last_step(arguments, first)
    for step in range(first, last):
        torch.manual_seed(step * ranks + rank)
        optimizer.param_groups[0]["lr"] = arguments.lr * (1 - step / arguments.steps)
        start = (step * ranks + rank) * arguments.batch
        batch = training[torch.arange(start, start + arguments.batch) % len(training)]
        model(batch, labels=batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    if arguments.stop_at is not None:
        dcp.save(state(last), checkpoint_id=arguments.checkpoint)
    loss = held_out_loss(model, held_out)
    if rank == 0:
        print(f"from step {first} on {ranks} ranks, held-out loss: {loss:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
