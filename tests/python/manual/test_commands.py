"""The shell commands of the README and the manual run, on this build.

One whose output the page shows runs as it is, and must print that. The others run with less work.
"""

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
MPIEXEC = shlex.quote(os.environ["MPX_TEST_MPIEXEC"])
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
NO_NAMESPACES = 77
LOOPBACK = "--standalone --local-addr 127.0.0.1"

NOT_RUN = {
    r"scripts/test\.sh": "it is a check",
    r"gpu-check\.sh": "it needs a GPU",
    r"^cmake |^pip ": "it builds the library again",
    r"apt-get|^export PATH": "it sets up a machine",
}

TORCHRUN = (r"\btorchrun", f"{sys.executable} -m torch.distributed.run {LOOPBACK}")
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
    TORCHRUN,
]


def blocks():
    for page in PAGES:
        found = re.findall(r"```sh\n(.*?)```(?:\n\n```text\n(.*?)```)?", page.read_text(), re.S)
        yield from ((page.name, block, output) for block, output in found)


COMMANDS = [
    pytest.param(re.sub(r" +#.*", "", line), id=f"{page}: {line}")
    for page, block, output in blocks()
    for line in ([] if output else block.splitlines())
]
SESSIONS = [
    pytest.param(block, output, id=f"{page}: {block.splitlines()[0]}")
    for page, block, output in blocks()
    if output
]
PROGRAM = re.compile(r"```\w+\n((?:#|//) (\w+\.\w+)\n.*?)```", re.S)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It has the files that the commands name, and keeps what earlier ones have written."""
    path = tmp_path_factory.mktemp("manual")
    (path / "book.txt").write_text((ROOT / "README.md").read_text())
    for rank in range(4):
        save_file({"weight": np.full(300, rank, np.float32)}, path / f"rank{rank}.safetensors")
    for page in PAGES:
        for code, name in PROGRAM.findall(page.read_text()):
            (path / name).write_text(code)
    subprocess.run(["cmake", "--install", BIN.parent, "--prefix", path / "prefix"], check=True)
    return path


def shell(script, folder):
    packages = next(folder.glob("prefix/**/pkgconfig"))
    paths = {
        "PATH": f"{BIN}:{Path(sys.executable).parent}",
        "PKG_CONFIG_PATH": packages,
        "LD_LIBRARY_PATH": packages.parent,
    }
    own = {name: f"{path}:{os.environ.get(name, '')}".rstrip(":") for name, path in paths.items()}
    return subprocess.run(
        ["bash", "-e", "-c", script],
        cwd=folder,
        env=os.environ | own | {"MPX_SIM_FOLDER": str(folder)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )


def test_every_snippet_is_in_a_language_that_a_test_takes():
    """tests/package and tests/sim compile C++ fragments, and test_manual.py runs Python's."""
    pages = {}
    for page in PAGES:
        fragments = PROGRAM.sub("", page.read_text())
        for language in re.findall(r"^```(\w*)\n.*?^```$", fragments, re.S | re.M):
            pages.setdefault(language, set()).add(page.stem)
        for _, name in PROGRAM.findall(page.read_text()):
            assert any(name in session.values[0] for session in SESSIONS)
    assert set(pages) == {"cpp", "diff", "python", "sh", "text"}
    assert pages["cpp"] == {"collectives", "checkpoints", "gpu", "optimizer"}
    assert len(COMMANDS) > 25 and len(SESSIONS) > 8


@pytest.mark.parametrize(("block", "output"), SESSIONS)
def test_a_program_prints_what_the_page_shows(folder, block, output):
    run = shell(re.sub(*TORCHRUN, block).replace("mpirun", MPIEXEC), folder)
    assert run.returncode == 0, run.stdout
    printed = iter(run.stdout.splitlines())
    for line in output.splitlines():
        pattern = ".*".join(map(re.escape, line.split("...")))
        assert any(re.fullmatch(pattern, each) for each in printed), f"{line}\n{run.stdout}"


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

    run = shell(f'ranks() {{ {MPIEXEC} -n "${{MPX_RANKS:-2}}" "$@"; }}; {command}', folder)
    if run.returncode == NO_NAMESPACES:
        pytest.skip(run.stdout)
    assert run.returncode == 0 and run.stdout, f"{command}\n{run.stdout}"
