"""torch's own wrapper: the way out for sparse gradients and for torch's communication hooks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from typing_extensions import override

from lightning_coll.engines.gradients.replicas import parameters_of, shared_parameters
from lightning_coll.errors import ConfigError
from lightning_coll.strategy.modes.base import GradientMode

if TYPE_CHECKING:
    from lightning_coll.strategy.coll_strategy import CollStrategy


class TorchDDP(GradientMode):
    def __init__(self, strategy: "CollStrategy") -> None:
        super().__init__(strategy)
        self._wrapper: DistributedDataParallel | None = None
        self._unwatched: dict[Tensor, str] = {}

    @override
    def prepare_model(self) -> None:
        super().prepare_model()
        options = self.options
        arguments = {"bucket_cap_mb": options.bucket_mb, "find_unused_parameters": options.find_unused_parameters}
        self._wrapper = self.strategy.wrap_in_ddp(arguments | (options.ddp_kwargs or {}))
        frozen = shared_parameters(self.module).items() if self.wire.size > 1 else ()
        self._unwatched = {param: name for param, name in frozen if not param.requires_grad}

    @override
    def prepare_training(self) -> None:
        self.strategy.patches.wrap(self.strategy.precision_plugin, "backward", self._backward)

    def _backward(self, run: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._ends_in_local_pass = self.accumulating
        if not self.accumulating:  # the wrapper's own waits are unchecked, and hidden from the watchdog
            self.control.vote("gradient exchange")
        run(*args, **kwargs)

    @override
    def before_update(self, optimizer: Optimizer) -> None:
        for param in parameters_of(optimizer) if self._unwatched else ():
            if param.grad is not None and param in self._unwatched:
                raise ConfigError(
                    f"Rank {self.strategy.global_rank}: {self._unwatched[param]!r} was frozen when torch's wrapper was "
                    "built, so its gradient is never averaged and the replicas would drift apart. Use "
                    "grad_sync='all_reduce', or freeze it no earlier than on_fit_start."
                )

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
        self._wrapper, self._unwatched, self._ends_in_local_pass = None, {}, False
        super().teardown()
