"""The Python benchmarks run, with little work, and give the JSON that the tables are made of."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

BENCH = Path(__file__).parents[3] / "bench/python"
TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"


@pytest.mark.parametrize(
    ("command", "key"),
    [
        ("peers.py --sizes 1", "bytes"),
        ("backend.py --sizes 1024", "us_over_own"),
        ("lean.py", "held"),
        ("lean.py --peak lean --width 4", "peak"),
    ],
)
def test_a_benchmark_prints_lines_of_json(command, key):
    words = f"{TORCHRUN} {command} --parameters 4096 --rounds 1".split()
    printed = subprocess.check_output([sys.executable, *words], cwd=BENCH, text=True, timeout=300)
    assert any(key in json.loads(line) for line in printed.splitlines())
