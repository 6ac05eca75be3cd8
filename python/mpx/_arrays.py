"""Tensors and arrays as the library's buffers. Nothing here copies."""

import sys
from dataclasses import KW_ONLY, dataclass
from typing import Any

from . import _core
from ._errors import pass_on_if_from_handler

# A PyTorch tensor, a numpy array, anything else with DLPack and a `dtype`, or a Buffer.
Array = Any

# DLPack's numbers for CUDA's plain and managed memory, and for its default stream.
_ON_CUDA = (2, 13)
_LEGACY_STREAM = 1


@dataclass(frozen=True)
class Buffer:
    """Wraps a tensor or array, to reinterpret its dtype or to scale it.

    `dtype` reads its bytes as another type of the same width, such as `"hif8"` in a uint8 tensor.
    `multiplier` scales an input as it is read, and may differ between ranks.
    """

    array: Array
    dtype: Any = None
    _: KW_ONLY
    multiplier: float = 1.0


def dtype_name(dtype: Any) -> str:
    """Takes a name, or a dtype or scalar type of PyTorch or numpy."""
    return dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")


def is_tensor(array: Array) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def _is_numpy(array: Array) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(array, numpy.ndarray)


def _exportable(array: Array) -> Array:
    if is_tensor(array):
        torch = sys.modules["torch"]
        if array.layout != torch.strided:
            raise TypeError(f"it is {array.layout}, but mpx takes only dense tensors")
        if array.is_neg():
            raise TypeError("it is a negated view; call resolve_neg()")
        if type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise TypeError(
                f"a {type(array).__name__} has no memory of its own; pass its local tensor"
            )
        plain = array.detach() if array.requires_grad else array
        # Before 2.9, PyTorch does not export fp8.
        bytewide = plain.element_size() == 1 and plain.is_floating_point()
        return torch.utils.dlpack.to_dlpack(plain.view(torch.uint8) if bytewide else plain)
    if _is_numpy(array):
        if not array.dtype.isnative:
            raise TypeError("its byte order is not this machine's")
        # numpy does not export the types that other packages add to it.
        return array.view(f"u{array.itemsize}") if array.itemsize <= 2 else array
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"a {type(array).__name__} is no tensor or array")
    return array


def _is_immutable(array: Array) -> bool:
    """JAX exports its arrays as writable, but refuses to assign even none of their elements."""
    if not (hasattr(array, "__setitem__") and hasattr(array, "__getitem__")):
        return False
    nothing = slice(0) if getattr(array, "ndim", 1) else ...
    try:
        array[nothing] = array[nothing]
    except TypeError:
        return True
    return False


def _capsule(array: Array, stream: int, **options: Any) -> Any:
    """Exports another library's array. On a GPU, that library makes `stream` wait for its work."""
    on_gpu = hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] in _ON_CUDA
    ordering = {"stream": stream or _LEGACY_STREAM} if on_gpu else {}
    try:
        return array.__dlpack__(**ordering, max_version=(1, 0), **options)
    except TypeError:  # It is older than these arguments.
        return array.__dlpack__(**ordering)


def _writable_export(array: Array, name: str, multiplier: float, stream: int) -> _core.View:
    """Exports an output. Rejects a copy, which DLPack allows, since the result would be lost."""
    if _is_immutable(array):
        raise TypeError(f"a {type(array).__name__} is immutable; give mpx an `out` to write")

    def export() -> _core.View:
        return _core.writable(_capsule(array, stream, copy=False), name, multiplier)

    first = export()
    if export().address != first.address:
        raise TypeError(
            f"a {type(array).__name__} exports a copy of itself, which cannot be an output"
        )
    return first


def view(given: Array, *, writable: bool, stream: int = 0) -> _core.View:
    """Raises an exception on this rank if the array cannot be used as it is."""
    buffer = given if isinstance(given, Buffer) else Buffer(given)
    array = buffer.array
    exported = _exportable(array)
    if writable and not getattr(getattr(array, "flags", None), "writeable", True):
        raise TypeError("it is read-only")
    name = dtype_name(array.dtype if buffer.dtype is None else buffer.dtype)
    if exported is array and not _is_numpy(array):
        if writable:
            return _writable_export(array, name, buffer.multiplier, stream)
        exported = _capsule(array, stream)
    return (_core.writable if writable else _core.readable)(exported, name, buffer.multiplier)


def as_bytes(array: Array) -> Array:
    """Returns a tensor or numpy array as flat bytes, copying it only if it is not contiguous."""
    if _is_numpy(array):
        return array.ravel().view("u1")
    if not is_tensor(array):
        return array
    uint8 = sys.modules["torch"].uint8
    flat = array.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(uint8) if len(flat) else flat.to(uint8)


def listed(arrays: Array) -> list[Array]:
    return list(arrays) if isinstance(arrays, list | tuple) else [arrays]


def views(arrays: list[Array], role: str, *, writable: bool, stream: int = 0) -> list[_core.View]:
    found = []
    for index, array in enumerate(arrays):
        try:
            found.append(view(array, writable=writable, stream=stream))
        except Exception as error:
            pass_on_if_from_handler(error)
            raise ValueError(f"{role}{f' {index}' if len(arrays) > 1 else ''}: {error}") from error
    return found


def _bare(arrays: list[Array]) -> list[Array]:
    return [array.array if isinstance(array, Buffer) else array for array in arrays]


def _tensors(arrays: list[Array]) -> list[Array]:
    return [array for array in _bare(arrays) if is_tensor(array)]


def any_foreign(arrays: list[Array]) -> bool:
    """Whether an allocator that does not know the call's stream could reuse an array's memory."""
    return not all(map(is_tensor, _bare(arrays)))


def stream_of(arrays: list[Array]) -> int:
    """PyTorch's or CuPy's current stream for their arrays. Others get the default stream."""
    cupy = sys.modules.get("cupy")
    for array in _bare(arrays):
        if is_tensor(array) and array.is_cuda:
            return torch_stream(array.device)
        if cupy is not None and isinstance(array, cupy.ndarray):
            return int(cupy.cuda.get_current_stream(array.device.id).ptr)
    return 0


def torch_stream(device: Any) -> int:
    """PyTorch's current stream there, or the default stream if PyTorch is not in use."""
    torch = sys.modules.get("torch")
    if torch is None or device == "cpu":
        return 0
    return int(torch.cuda.current_stream(device).cuda_stream)


def empty_cache() -> None:
    """The library calls it when a GPU has no memory left."""
    if (torch := sys.modules.get("torch")) is not None:
        torch.cuda.empty_cache()


def mark_written(arrays: list[Array]) -> None:
    """So that autograd notices if it had saved one of them for a backward pass."""
    if tensors := _tensors(arrays):
        sys.modules["torch"].autograd.graph.increment_version(tensors)
