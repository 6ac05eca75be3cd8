import pytest
from jobs import run_together


@pytest.fixture
def script(tmp_path):
    def write(code):
        path = tmp_path / "job.py"
        path.write_text("import os, sys, time, numpy as np, mpx\n" + code)
        return path

    return write


@pytest.fixture
def run(script):
    return lambda launcher, code, **variables: run_together(script(code), [(launcher, variables)])[
        0
    ]
