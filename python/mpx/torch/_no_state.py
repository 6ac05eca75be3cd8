"""The placeholder for `optimizer.state`, where PyTorch's optimizers keep their moments."""

from typing import Any, NoReturn

from .._errors import Error
from ._state_dict import for_distributed_checkpoint


def refuse() -> NoReturn:
    raise Error(
        "ShardedAdamW.state: the moments are sharded, and not kept here. state.clear() on all "
        "ranks resets them. To read or edit them, use consolidate_state_dict(), state_dict() and "
        "load_state_dict()"
    )


class NoState(dict[Any, Any]):
    """Iterates as empty, since frameworks walk `state` to move tensors between devices."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def clear(self) -> None:
        self._optimizer._reset_state()

    def __bool__(self) -> bool:
        # Or torch.distributed.checkpoint would take a step to fill it.
        return True

    def __getitem__(self, parameter: Any) -> Any:
        # It reads only the names, to unflatten a state dict.
        return self._optimizer._kinds_of(parameter) if for_distributed_checkpoint() else refuse()

    def _refuse(self, *_: Any) -> NoReturn:
        refuse()

    __setitem__ = __delitem__ = pop = _refuse
