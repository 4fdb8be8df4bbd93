"""torch's own wrapper: the way out for sparse gradients and for torch's communication hooks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from typing_extensions import override

from lightning_coll.comm.groups import groups
from lightning_coll.engines.parallel.grad_sync import GradSync
from lightning_coll.engines.parallel.options import LoopTraits
from lightning_coll.engines.parallel.replicas import SharedBuffers, broadcast, parameters_of, shared_parameters
from lightning_coll.errors import ConfigError


class TorchDDPSync(GradSync):
    """Carries the wrapper's bucket order over a resume, since the backend's order of addition depends on it.

    Unless it looks for unused parameters, the wrapper regroups its buckets after its first pass, in the order in which
    the gradients came. With a static graph it does too, but after passes of its own kind, which are not replayed.
    """

    def __init__(self, wrapper: DistributedDataParallel, device: torch.device, loop: LoopTraits) -> None:
        super().__init__(groups.world.comm, groups.world.control, device)
        self.wrapper, self._loop = wrapper, loop
        params = shared_parameters(wrapper.module).items() if self.comm.size > 1 else ()
        self._unwatched = {param: name for param, name in params if not param.requires_grad}
        self._order: list[tuple[str, bool]] = []
        """Each parameter's name, and whether its gradient is sparse."""

    def _will_regroup(self) -> bool:
        return not (self._order or self.wrapper.static_graph or self.wrapper.find_unused_parameters)

    def _trainable(self) -> dict[str, Tensor]:
        return {name: param for param, name in shared_parameters(self.wrapper.module).items() if param.requires_grad}

    @override
    def backward(self, loss: Tensor, run: Callable[[], object]) -> None:
        # User code may have called the wrapper's own no_sync.
        is_local = self.ends_in_local_pass = self.accumulating or not self.wrapper.require_backward_grad_sync
        if not is_local:  # the wrapper's own waits are unchecked, and hidden from the watchdog
            self.control.all_max("gradient exchange")
        if is_local or not self._will_regroup():
            return super().backward(loss, run)
        with ExitStack() as hooks:
            for name, param in self._trainable().items():
                hooks.enter_context(param.register_post_accumulate_grad_hook(partial(self._note_arrival, name)))
            run()

    def _note_arrival(self, name: str, param: Tensor) -> None:
        self._order.append((name, param.grad is not None and param.grad.is_sparse))

    @override
    @contextmanager
    def no_sync(self) -> Iterator[None]:
        with super().no_sync(), self.wrapper.no_sync():
            yield

    @override
    def before_update(self, optimizer: Optimizer) -> None:
        for param in parameters_of(optimizer) if self._unwatched else ():
            if param.grad is not None and param in self._unwatched:
                raise ConfigError(
                    f"Rank {self.comm.rank}: {self._unwatched[param]!r} was frozen when torch's wrapper was "
                    "built, so its gradient is never averaged and the replicas would drift apart. Use "
                    "grad_sync='all_reduce', or freeze it no earlier than on_fit_start."
                )

    @override
    def share_buffers(self, buffers: SharedBuffers) -> None:
        if self.wrapper.broadcast_buffers:
            super().share_buffers(buffers)
            # A moving average copies each rank's own, and may be about to stand in for the model.
            copies = [tensor for tensor in self._loop.moving_averages().values() if not isinstance(tensor, Parameter)]
            if copies:
                broadcast(copies, self.comm, "buffers of the averaged model")

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"ddp_order": list(self._order)} if self._order else {}

    @override
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Give a new wrapper a first pass of zeros in the saved order, unless it trains other parameters."""
        if not state.get("ddp_order") or not self._will_regroup():
            return
        self._order, params = list(state["ddp_order"]), self._trainable()
        if sorted(params) != sorted(name for name, _ in self._order):
            return
        reducer: Any = self.wrapper.reducer
        reducer.prepare_for_forward()
        reducer.prepare_for_backward([])
        with torch.enable_grad():
            for name, is_sparse in self._order:
                zeros = torch.zeros_like(params[name])
                params[name].backward(zeros.to_sparse(1) if is_sparse else zeros)
        for param in params.values():
            param.grad = None
        reducer._rebuild_buckets()
