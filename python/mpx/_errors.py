"""mpx's exception, and the classification of other exceptions."""

import inspect
import itertools
import traceback


class Error(RuntimeError):
    """The exception that mpx raises. `code` names the cause.

    After `invalid_argument` or `mismatch` in a collective, every rank has the error, nothing was
    written, and the communicator still works. After `timeout`, `transport`, `device` or `aborted`,
    the communicator can no longer be used. Overflow is not an error: see Result.found_inf().
    """

    __module__ = "mpx"

    def __init__(self, message: str, code: str = "invalid_argument") -> None:
        super().__init__(message)
        self.code = code


def pass_on_if_from_handler(error: Exception) -> None:
    """Re-raises an exception from a signal handler, so that it is not reported as a bad argument.

    A handler is recognized by its argument, which is the frame that it interrupted.
    """
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    for caller, callee in itertools.pairwise(frames):
        names, rest, _, values = inspect.getargvalues(callee)
        arguments = [*map(values.get, names), *(values.get(rest, ()) if rest else ())]
        if any(argument is caller for argument in arguments):
            raise error


def is_lack_of_memory(error: BaseException | None) -> bool:
    """PyTorch's allocator for the host raises a plain RuntimeError."""
    return error is not None and (
        isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"
        or "can't allocate memory" in str(error)
        or is_lack_of_memory(error.__cause__)
    )
