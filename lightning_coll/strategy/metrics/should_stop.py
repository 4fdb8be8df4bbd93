"""All ranks leave training together, whichever of them sets ``trainer.should_stop``."""

from collections.abc import Callable

from lightning_coll.strategy.context import RunContext

_CALL = "trainer.should_stop"


class ShouldStop:
    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._agreed = self._pending = False

    @property
    def is_new(self) -> bool:
        """It is set on this rank, and the others may not know."""
        is_set = bool(self._context.trainer.should_stop)
        self._agreed &= is_set
        return is_set and not self._agreed

    def agree(self) -> None:
        """On all ranks: if one wants to stop, all do."""
        if self._context.control.all_max(_CALL, [self.is_new or self._pending])[0]:
            self._context.trainer.should_stop = self._agreed = True
        self._pending = False

    def stop_if_all_do(self, all_call: Callable[[str], bool]) -> None:
        """After a step's last control frame. Unless every rank's stop is new, it is put off until they meet."""
        self._context.trainer.should_stop = self._agreed = not self._pending and all_call(_CALL)
        self._pending = not self._agreed
