import ast
import pickle
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from nanobind.stubgen import StubGen

import mpx


def test_the_import_loads_neither_pytorch_nor_the_mpi_module():
    code = "import sys, mpx; mpx.init(); print({'torch', 'numpy', 'mpx._mpi'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_lone_process_is_a_world_of_one():
    comm, array = mpx.init(timeout=5), np.ones(3, np.float32)
    comm.allreduce(array, scale=2)
    assert (comm.rank, comm.size, comm.timeout, array.tolist()) == (0, 1, 5, [2, 2, 2])


def test_an_error_keeps_its_code_between_processes():
    with pytest.raises(mpx.Error, match="MPX_TIMEOUT|timeout") as caught:  # noqa: RUF043
        mpx.init(timeout=-1)
    assert caught.value.code == "invalid_argument"
    assert pickle.loads(pickle.dumps(mpx.Error("late", "timeout"))).code == "timeout"


def test_the_stub_is_that_of_the_extension():
    """To renew it: python -m nanobind.stubgen -m mpx._core -o python/mpx/_core.pyi"""

    def definitions(text):
        return [
            ast.dump(node)
            for node in ast.parse(text).body
            if isinstance(node, ast.FunctionDef | ast.ClassDef)
        ]

    generator = StubGen(mpx._core)
    generator.put(mpx._core)
    assert definitions(Path(mpx.__file__).with_name("_core.pyi").read_text()) == definitions(
        generator.get()
    )


@pytest.mark.parametrize("name", ["e4m3", "e3m4", "e5m2fnuz", "e4m3b11fnuz", "e8m0fnu"])
def test_formats_with_similar_names_are_refused(name):
    with pytest.raises(mpx.Error, match=name):
        mpx.convert(np.ones(4, getattr(ml_dtypes, f"float8_{name}")), np.empty(4, np.float32))
