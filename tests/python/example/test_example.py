"""The fine-tuning example, on a tiny model of the same kind."""

import subprocess
import sys
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import mpx

EXAMPLE = Path(__file__).parents[3] / "examples/finetune/micro_batches.py"
TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1"


def test_4_ranks_and_then_2_and_1_end_with_the_bits_of_an_unbroken_run(tmp_path):
    words = Tokenizer(models.WordLevel({str(n): n for n in range(50)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    sizes = {"vocab_size": 50, "n_positions": 8, "n_embd": 32, "n_layer": 1, "n_head": 2}
    start = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    start.save_pretrained(tmp_path)
    (tmp_path / "text").write_text(" ".join(str(n * n % 47) for n in range(400)))

    def weights_after(name, *legs):
        for ranks, stop in legs:
            torchrun = f"{TORCHRUN} --nproc-per-node {ranks}"
            flags = f"text --model . --length 8 --with exact --checkpoint {name} --stop-at {stop}"
            launcher = torchrun.split() if ranks > 1 else []
            subprocess.run(
                [sys.executable, *launcher, EXAMPLE, *flags.split()], cwd=tmp_path, check=True
            )
        return mpx.torch.load_weights(tmp_path / name, masters=True)

    unbroken = weights_after("whole", (1, 6))
    torch.testing.assert_close(
        weights_after("broken", (4, 2), (2, 4), (1, 6)), unbroken, rtol=0, atol=0
    )
    before = start.lm_head.weight.bfloat16().float()
    assert (unbroken["lm_head.weight"] != before).all()
