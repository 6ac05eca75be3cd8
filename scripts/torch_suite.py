"""Runs PyTorch's own distributed tests, from its wheel, on Gloo and on the backend "mpx".

Every test that passes on Gloo must pass on mpx, unless docs/reference/pytorch.md lists it.
A test that PyTorch runs only for the name "gloo" gets mpx through mpx.run. The exit status is 1
for any other.
"""

import argparse
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent


def run_here(way: str, pattern: str, report: Path) -> None:
    """In a process of its own, since the suite reads its backend when it is imported."""
    if way == "renamed":
        from mpx.run import replace_backends

        replace_backends()
    from torch.testing._internal.common_distributed import DistTestCases

    for backends in DistTestCases.backend_feature.values():
        backends.add("mpx")
    from torch.testing._internal.distributed import distributed_test

    suite: Any = distributed_test

    class Tests(suite.TestDistBackend, suite.DistributedTest._DistTestBase):  # type: ignore[misc]
        def setUp(self) -> None:
            super().setUp()
            # A fresh interpreter for each rank would take most of the time.
            self._start_processes(multiprocessing.get_context("fork").Process)

    outcomes = {}
    for name in unittest.defaultTestLoader.getTestCaseNames(Tests):
        if re.search(pattern, name):
            Tests(name).run(result := unittest.TestResult())
            faults = [text for _, text in result.errors + result.failures]
            outcomes[name] = faults[0] if faults else "skipped" if result.skipped else "passed"
    report.write_text(json.dumps(outcomes))


def outcomes_of(way: str, pattern: str, ranks: int) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        variables = {"BACKEND": "mpx" if way == "mpx" else "gloo", "WORLD_SIZE": str(ranks)}
        variables |= {"TEMP_DIR": folder, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
        command = [sys.executable, __file__, pattern, "--here", way, str(report)]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        if done.returncode != 0:
            sys.exit(done.stderr)
        return dict(json.loads(report.read_text()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regex for the tests' names")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--here", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.here:
        run_here(given.here[0], given.pattern, Path(given.here[1]))
        return 0

    def only(outcomes: dict[str, str], wanted: str) -> str:
        return "^(" + "|".join(name for name in outcomes if outcomes[name] == wanted) + ")$"

    gloo = outcomes_of("gloo", given.pattern, given.ranks)
    ours = outcomes_of("mpx", only(gloo, "passed"), given.ranks)
    ours |= outcomes_of("renamed", only(ours, "skipped"), given.ranks)
    listed = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/reference/pytorch.md").read_text()))
    failed = {name for name, outcome in ours.items() if outcome != "passed"}
    for name in sorted(failed):
        print(f"{name}: as the manual says" if name in listed else f"FAILED {name}: {ours[name]}")
    print(f"Of {len(gloo)} tests, {len(ours)} pass on Gloo, and {len(ours) - len(failed)} on mpx")
    return 1 if failed - listed or not ours else 0


if __name__ == "__main__":
    sys.exit(main())
