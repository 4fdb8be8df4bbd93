"""torch's own wrapper: the way out for sparse gradients and for torch's communication hooks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from lightning_coll.strategy.modes.base import GradientMode

if TYPE_CHECKING:
    from lightning_coll.strategy.coll_strategy import CollStrategy


class TorchDDP(GradientMode):
    def __init__(self, strategy: "CollStrategy") -> None:
        super().__init__(strategy)
        self._wrapper: DistributedDataParallel | None = None

    @override
    def prepare_model(self) -> None:
        super().prepare_model()
        options = self.options
        arguments = {"bucket_cap_mb": options.bucket_mb, "find_unused_parameters": options.find_unused_parameters}
        self._wrapper = self.strategy.wrap_in_ddp(arguments | (options.ddp_kwargs or {}))

    @override
    def prepare_training(self) -> None:
        self.strategy.patches.wrap(self.strategy.precision_plugin, "backward", self._backward)

    def _backward(self, run: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._ends_in_local_pass = self.accumulating
        if not self.accumulating:  # the wrapper's own waits are unchecked, and hidden from the watchdog
            self.control.vote("gradient exchange")
        run(*args, **kwargs)

    @override
    @contextmanager
    def accumulate(self) -> Iterator[None]:
        assert self._wrapper is not None
        with super().accumulate(), self._wrapper.no_sync():
            yield

    @override
    def share_buffers(self) -> None:
        if self._wrapper is not None and self._wrapper.broadcast_buffers:
            super().share_buffers()

    @override
    def on_evaluation_start(self) -> None:
        super().on_evaluation_start()
        self.strategy.model = self.module  # the wrapper's forward communicates, but a rank may have no batch

    @override
    def on_evaluation_end(self) -> None:
        self.strategy.model = self._wrapper or self.module

    @override
    def teardown(self) -> None:
        self._wrapper, self._ends_in_local_pass = None, False
        super().teardown()
