"""How a process group sums."""

import os
from dataclasses import dataclass
from typing import Any

from ... import _arrays, _core
from ..._errors import Error


@dataclass(frozen=True)
class BackendOptions:
    """The `pg_options` of the backend "mpx". They are those of an allreduce, for all float sums.

    What is None is taken from the default group, or else from MPX_ACCUM and MPX_WIRE.
    """

    accum: Any = None
    wire: str | None = None

    def filled(self, parent: "BackendOptions | None") -> "BackendOptions":
        parent = parent or self
        return BackendOptions(self.accum or parent.accum, self.wire or parent.wire)

    def resolved(self) -> "BackendOptions":
        """With both set, and checked."""
        values = {}
        for name, usual in (("accum", "fp32"), ("wire", "exact")):
            given = getattr(self, name)
            variable = f"MPX_{name.upper()}"
            text = os.environ.get(variable, "").strip(" \t\r\n\"'")
            values[name] = _arrays.dtype_name(given or text or usual)
            try:
                _core.arguments([], [], 0, False, **{name: values[name]})  # type: ignore[arg-type]
            except Error as error:
                raise Error(f"{'BackendOptions' if given else variable}: {error}") from None
        return BackendOptions(**values)
