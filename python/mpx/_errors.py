"""The exception that mpx raises."""


class Error(RuntimeError):
    """A failure, with the name of its cause as `code`. Overflow is a result, not an error.

    After `invalid_argument` and `mismatch` in a collective, every rank has the error, nothing was
    written, and the communicator works. After `timeout`, `transport`, `device` or `aborted` it has
    failed.
    """

    __module__ = "mpx"

    def __init__(self, message: str, code: str = "invalid_argument") -> None:
        super().__init__(message)
        self.code = code
