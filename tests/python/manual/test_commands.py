"""The shell commands of the README and the manual run, on this build and with less work."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

ROOT = Path(__file__).parents[3]
BIN = Path(os.environ["MPX_TEST_BIN"])
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NO_NAMESPACES = 77
LOOPBACK = "--standalone --local-addr 127.0.0.1"

NOT_RUN = {
    r"scripts/(test|lint|compat|fuzz|pip-check|aarch64|slurm)\.sh|build/test/bin/": "it is a check",
    r"gpu-check\.sh": "it needs a GPU",
    r"^cmake |^pip |scripts/peers\.sh": "it builds the library again",
    r"\bfit\b": "the package's test runs it",
    r"finetune": "it downloads a model",
}

# In this order. The scripts would build build/release, so their programs stand in for them.
REWRITES = [
    (r"^sudo scripts/hosts\.sh", f"{ROOT}/scripts/hosts.sh --limit 60"),
    (r"^srun .* mpx-bench", "mpirun mpx-bench"),
    (r"mpirun( -n \d+)?", "ranks"),
    (r"scripts/run\.sh", "ranks mpx-bench"),
    (r"scripts/train\.sh", "ranks train"),
    (r"--stop-at \d+", "--stop-at 2"),
    (r"\btrain\b", "train --steps 4"),
    (r"\b\d+[MG]\b", "32K"),
    (r"(--expect-\w+) \d+", r"\1 1"),
    (r"--min-busbw \d+", "--min-busbw 1e-6"),
    (r"--duration \w+", "--duration 0.1s"),
    (r"mpx-bench check", "mpx-bench check -d bf16 --accum fp32"),
    (r"mpx-bench step( --model gpt2|(?! --model))", "mpx-bench step --model flat"),
    (r"mpx-bench step", "mpx-bench step --parameters 64K --tensors 20"),
    (r"mpx-bench(?!.* (-e|--sizes|check|step|replay)\b)", "mpx-bench -e 32K"),
    (r"mpx-bench(?=.* --device cuda)", "simulated-bench"),
    (r"(simulated-bench .*)-e 32K", r"\1-e 16 -n 1 -w 0"),
    (r"simulated-bench check", r"\g<0> --collective broadcast --algorithm auto"),
    (
        r"\btorchrun",
        f"{sys.executable} -m torch.distributed.run {LOOPBACK}",
    ),
    (r"bench/python/backend\.py.*", rf"{ROOT}/\g<0> --sizes 1024 --parameters 4096 --rounds 1"),
    (r"bench/python/lean\.py.*", rf"{ROOT}/\g<0> --width 4 --parameters 4096 --rounds 1"),
    (r"bench/python/peers\.py.*", rf"{ROOT}/\g<0> --sizes 1 --parameters 4096 --rounds 1"),
]


def commands():
    for page in PAGES:
        for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.S):
            # A block with a loop over several lines is one command.
            for line in [block] if "\ndone\n" in block else block.splitlines():
                command = re.sub(r" +#.*", "", line)
                yield pytest.param(command, id=f"{page.name}: {command.splitlines()[0]}")


COMMANDS = list(commands())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It has the files that the commands name, and keeps what earlier ones have written."""
    path = tmp_path_factory.mktemp("manual")
    (path / "book.txt").write_text((ROOT / "README.md").read_text())
    for rank in range(4):
        save_file({"weight": np.full(300, rank, np.float32)}, path / f"rank{rank}.safetensors")
    return path


def test_every_snippet_is_in_a_language_that_a_test_takes():
    """tests/package and tests/sim compile C and C++, and test_manual.py runs Python."""
    pages = {}
    for page in PAGES:
        for language in re.findall(r"^```(\w*)\n.*?^```$", page.read_text(), re.S | re.M):
            pages.setdefault(language, set()).add(page.stem)
    assert set(pages) == {"c", "cpp", "diff", "python", "sh", "text"}
    assert pages["c"] == {"c"}
    assert pages["cpp"] == {"README", "api", "checkpoints", "clusters", "gpu", "training"}
    assert len(COMMANDS) > 30


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_runs(folder, command):
    for path in re.findall(r"\b(?:scripts|examples|bench)/[\w/.-]+", command):
        assert (ROOT / path).is_file()
    for pattern, reason in NOT_RUN.items():
        if re.search(pattern, command):
            subprocess.run(["bash", "-n", "-c", command], check=True)
            pytest.skip(reason)
    for pattern, replacement in REWRITES:
        command = re.sub(pattern, replacement, command)
    if "simulated-bench" in command and not (BIN / "simulated-bench").exists():
        pytest.skip("this build has no CUDA")

    mpiexec = shlex.quote(os.environ["MPX_TEST_MPIEXEC"])
    script = f'ranks() {{ {mpiexec} -n "${{MPX_RANKS:-2}}" "$@"; }}; {command}'
    run = subprocess.run(
        ["bash", "-e", "-c", script],
        cwd=folder,
        env=os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}", "MPX_SIM_FOLDER": str(folder)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    if run.returncode == NO_NAMESPACES:
        pytest.skip(run.stderr)
    assert run.returncode == 0 and run.stdout, f"{command}\n{run.stdout}{run.stderr}"
