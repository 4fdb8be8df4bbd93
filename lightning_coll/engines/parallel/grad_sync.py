"""What ``DataParallel`` asks of whatever averages its gradients."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_coll.comm.backend import Communicator
from lightning_coll.comm.control import ControlChannel
from lightning_coll.engines.parallel import replicas
from lightning_coll.engines.parallel.norms import whole_norm


class GradSync:
    """By itself it averages nothing, as is right outside training. ``DataParallel`` documents the methods."""

    def __init__(self, comm: Communicator, control: ControlChannel, device: torch.device) -> None:
        self.comm, self.control, self.device = comm, control, device
        self.accumulating = self.ends_in_local_pass = False

    def follow(self, optimizers: Sequence[Optimizer]) -> None:
        """They, or their parameters, may have changed."""

    def backward(self, loss: Tensor, run: Callable[[], object]) -> None:
        run()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        outer, self.accumulating = self.accumulating, True
        try:
            yield
        finally:
            self.accumulating = outer

    def before_update(self, optimizer: Optimizer) -> None:
        """Afterwards the gradients are averaged."""

    def share_buffers(self, buffers: replicas.SharedBuffers) -> None:
        replicas.broadcast(buffers.tensors(), self.comm, "buffers")

    def grad_norm(self, params: list[Tensor]) -> Tensor:
        if not self.ends_in_local_pass:
            return whole_norm([param.grad for param in params if param.grad is not None], self.device)
        copies = [
            torch.zeros_like(p) if p.grad is None else p.grad.to_dense().clone() for p in params if p.requires_grad
        ]
        self.control.all_max("grad_norm")
        replicas.average(copies, self.comm, "grad_norm")
        return whole_norm(copies, self.device)

    def state_dict(self) -> dict[str, Any]:
        """What decides the backend's order of addition. It is the same on all ranks."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """``state`` may come from any mode."""

    def load_optimizer(self, optimizer: Optimizer, state: Mapping[str, Any]) -> None:
        optimizer.load_state_dict(state)  # type: ignore[arg-type]
