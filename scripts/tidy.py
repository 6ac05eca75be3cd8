"""Runs clang-tidy once on each source file of a build.

    tidy.py BUILD_DIR [FILE...]

Headers are checked through the sources that include them, and kernels as the simulator compiles
them. Most of the time would go into the system's headers, so those are precompiled.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TIDY = shutil.which("clang-tidy-22") or "clang-tidy"
CLANG = Path(shutil.which(TIDY) or TIDY).resolve().with_name("clang++")
PRECOMPILED = re.compile(r" -Winvalid-pch -include (\S*cmake_pch\.hxx)")


def sources_of(unit: Path) -> list[Path]:
    """A unity file stands for those that it includes."""
    if not unit.name.startswith("unity_"):
        return [unit]
    return [Path(name) for name in re.findall(r'#include "(.*)"', unit.read_text())]


def commands_of(build: Path) -> dict[Path, tuple[list[str], str | None]]:
    """Each file's flags and g++'s precompiled header, from the first target that has the file."""
    commands: dict[Path, tuple[list[str], str | None]] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        header = PRECOMPILED.search(entry["command"])
        words = shlex.split(PRECOMPILED.sub("", entry["command"]))
        flags = words[1 : words.index("-o")]
        for source in sources_of(Path(entry["file"])):
            if not source.is_relative_to(build):
                commands.setdefault(source.resolve(), (flags, header[1] if header else None))
    # A build with CUDA leaves these stubs out, so they borrow the flags of a neighbouring file.
    for absent in (
        path for depth in ("*/*", "*/src/*") for path in ROOT.glob(f"{depth}/cuda/absent.cpp")
    ):
        beside = (v for file, v in commands.items() if file.is_relative_to(absent.parents[1]))
        commands.setdefault(absent, next(beside))
    return commands


def precompile(header: str, folder: Path) -> list[str]:
    """Returns the flags that use it."""
    output = folder / f"{Path(header).parent.name}.pch"
    flags = ["-std=c++20", "-fPIC", "-DGTEST_HAS_PTHREAD=1", "-w", "-fpch-instantiate-templates"]
    subprocess.run([CLANG, *flags, "-x", "c++-header", header, "-o", output], check=True)
    return ["-include-pch", str(output), "-Xclang", "-fno-validate-pch"]


def main() -> int:
    build = Path(sys.argv[1]).resolve()
    commands = commands_of(build)
    files = [Path(name).resolve() for name in sys.argv[2:]] or list(commands)
    folder = build / "tidy"
    folder.mkdir(exist_ok=True)
    headers = sorted({header for _, header in commands.values() if header})

    def check(file: Path) -> bool:
        flags, header = commands[file]
        more = precompiled[header] if header else []
        run = subprocess.run(
            [TIDY, "--quiet", file, "--", *flags, *more], capture_output=True, text=True
        )
        if run.returncode != 0:
            print(run.stdout + run.stderr, flush=True)
        return run.returncode == 0

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        made = pool.map(precompile, headers, [folder] * len(headers))
        precompiled = dict(zip(headers, made, strict=True))
        passed = list(pool.map(check, files))
    print(f"clang-tidy: {sum(passed)} of {len(passed)} files are clean")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
