"""What stands at `optimizer.state`, where PyTorch's optimizers keep their moments."""

from typing import Any, NoReturn

from .._errors import Error


def refuse() -> NoReturn:
    raise Error(
        "ShardedAdamW.state: the moments are sharded, and not kept here. state.clear() on all "
        "ranks resets them. To read or edit them, use consolidate_state_dict(), state_dict() and "
        "load_state_dict()"
    )


class NoState(dict[Any, Any]):
    """It lists nothing, since frameworks walk it to move tensors between devices."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def clear(self) -> None:
        self._optimizer._reset_state()

    def __bool__(self) -> bool:
        # Or torch.distributed.checkpoint would take a step to fill it.
        return True

    def _refuse(self, *_: Any) -> NoReturn:
        refuse()

    __getitem__ = __setitem__ = __delitem__ = pop = _refuse
