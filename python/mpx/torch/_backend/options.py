"""How a process group sums."""

import os
from dataclasses import dataclass
from typing import Any

from ... import _arrays, _core
from ..._errors import Error


@dataclass(frozen=True)
class BackendOptions:
    """Options of the torch.distributed backend "mpx", to pass as `pg_options`.

    `accum` and `wire` are as in Communicator.allreduce(), and apply to all of the group's
    floating-point sums. None takes the default group's value, or else `MPX_ACCUM` or `MPX_WIRE`.
    """

    accum: Any = None
    wire: str | None = None

    def _filled(self, parent: "BackendOptions | None") -> "BackendOptions":
        """Returns a copy whose unset options are taken from `parent`."""
        parent = parent or self
        return BackendOptions(self.accum or parent.accum, self.wire or parent.wire)

    def _resolved(self) -> "BackendOptions":
        """Returns a validated copy, with unset options from the environment or the defaults."""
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
