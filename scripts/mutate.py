"""Weakens the peer protocol in each way of tests/sim/mutants.toml, and finds a test that fails.

It works on a copy of the sources in build/mutants. The exit status is 1 if a mutant survives.
"""

import argparse
import re
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import tomllib

ROOT = Path(__file__).resolve().parent.parent
SOURCES, BUILD = ROOT / "build/mutants/sources", ROOT / "build/mutants/build"
# The quick ones first.
SIMULATED = ["Of/OneLaunch.*", "Peer*-PeerCost.*", "On/PeerKernels.*", "*/peer*:*/two_level"]
PTX_TEST = "Device.ThePeerKernelsPtxHasItsOrdersAndScopes"
TIMED_OUT = 124


@dataclass(frozen=True)
class Mutant:
    file: str
    name: str
    old: str
    new: str


def listed() -> list[Mutant]:
    table = tomllib.loads((ROOT / "tests/sim/mutants.toml").read_text())
    mutants = [Mutant(file, name, **how) for file in table for name, how in table[file].items()]
    for mutant in mutants:
        if (ROOT / mutant.file).read_text().count(mutant.old) != 1:
            sys.exit(f"{mutant.name}: {mutant.file} must have {mutant.old!r} once")
    return mutants


def run(*command: str | Path) -> None:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode != 0:
        sys.exit(done.stdout)


def failing_test(usual_seconds: dict[str, float]) -> str | None:
    """The first run fills `usual_seconds`. Far slower tests in a later run count as hung."""
    run("cmake", "--build", BUILD, "--target", "device_sim_test")
    for tests in SIMULATED:
        program = [f"{BUILD}/bin/device_sim_test", "--gtest_fail_fast", f"--gtest_filter={tests}"]
        limit, start = 20 + 5 * usual_seconds.get(tests, 600), time.monotonic()
        done = subprocess.run(["timeout", str(limit), *program], capture_output=True, text=True)
        usual_seconds.setdefault(tests, time.monotonic() - start)
        if done.returncode != 0:
            started = re.findall(r"\[ RUN +\] (\S+)\n(?!.*Skipped)", done.stdout)
            failed = re.findall(r"\[  FAILED  \] ([^\s,]+)", done.stdout)
            hangs = " hangs" if done.returncode == TIMED_OUT else ""
            return f"Sim.{failed[0] if failed else started[-1]}{hangs}"
    checked = subprocess.run(["ctest", "--test-dir", BUILD, "-R", PTX_TEST], capture_output=True)
    return PTX_TEST if checked.returncode != 0 else None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only mutants whose names have one of these")
    parser.add_argument("--list", action="store_true", help="only check and print the list")
    given = parser.parse_args()
    mutants = [m for m in listed() if any(word in m.name for word in given.words or [""])]
    if given.list:
        print("\n".join(mutant.name for mutant in mutants))
        return 0

    shutil.rmtree(SOURCES, ignore_errors=True)
    # The copies get new timestamps, or an object file of an interrupted run would keep its mutant.
    left_out = shutil.ignore_patterns("build", "dist", ".*")
    shutil.copytree(ROOT, SOURCES, ignore=left_out, copy_function=shutil.copy)
    options = ["BUILD_TESTS=ON", "BUILD_BENCH=OFF", "WITH_CUDA=ON", "WITH_MPI=OFF"]
    run("cmake", "-GNinja", "-S", SOURCES, "-B", BUILD, *(f"-DMPX_{each}" for each in options))
    usual_seconds: dict[str, float] = {}
    if (test := failing_test(usual_seconds)) is not None:
        sys.exit(f"with no mutant: {test}")
    survivors = 0
    for mutant in mutants:
        path, text = SOURCES / mutant.file, (ROOT / mutant.file).read_text()
        path.write_text(text.replace(mutant.old, mutant.new))
        try:
            test = failing_test(usual_seconds)
        finally:
            path.write_text(text)
        survivors += test is None
        print(f"{mutant.name}: {test or 'SURVIVED'}", flush=True)
    print(f"{len(mutants) - survivors} of {len(mutants)} mutants fail a test")
    return 1 if survivors else 0


if __name__ == "__main__":
    sys.exit(main())
