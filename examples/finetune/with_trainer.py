"""Fine-tunes a language model under Hugging Face's Trainer, stock or with one of mpx's optimizers.

    torchrun --nproc-per-node 2 examples/finetune/with_trainer.py TEXT --with sharded

Put `-m mpx.run` before the script to run it on the backend too.
"""

from typing import Any

from task import argument_parser, held_out_loss, read_sequences
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import mpx
from mpx.trainers.transformers import ShardedTrainer


def main() -> None:
    parser = argument_parser(__doc__, ["stock", "adamw", "sharded"])
    parser.add_argument("--checkpoints", default="finetuned", help="a folder")
    parser.add_argument("--resume", help="one of the checkpoints in it")
    arguments = parser.parse_args()
    held_out, training = read_sequences(arguments)
    settings = TrainingArguments(
        arguments.checkpoints,
        use_cpu=True,
        max_steps=arguments.steps,
        save_steps=max(arguments.steps // 2, 1),
        logging_steps=10,
        per_device_train_batch_size=arguments.batch,
        learning_rate=arguments.lr,
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
    )
    options: dict[str, Any] = {}
    if arguments.trainer == "adamw":
        options["optimizer_cls_and_kwargs"] = mpx.torch.AdamW, {"lr": arguments.lr}
    trainer = (ShardedTrainer if arguments.trainer == "sharded" else Trainer)(
        AutoModelForCausalLM.from_pretrained(arguments.model),
        settings,
        train_dataset=[{"input_ids": row, "labels": row} for row in training],
        **options,
    )
    trainer.train(arguments.resume)
    if trainer.is_world_process_zero():
        print(f"held-out loss: {held_out_loss(trainer.model, held_out):.4f}")


if __name__ == "__main__":
    main()
