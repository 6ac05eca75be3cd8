"""The oldest versions of PyTorch that will do."""

import torch

PACKAGE = (2, 8)
BACKEND = (2, 14)  # From then on, a backend can be written in Python.


def require(version: tuple[int, int], what: str) -> None:
    if tuple(int(part) for part in torch.__version__.split(".")[:2]) < version:
        raise ImportError(
            f"{what} needs PyTorch {version[0]}.{version[1]} or later, but this is "
            f"{torch.__version__}"
        )


require(PACKAGE, "mpx.torch")
