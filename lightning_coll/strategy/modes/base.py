"""What every mode does: equal models at the start, rank 0's buffers, and the frame of an optimizer step."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_coll.comm.backend import Wire
from lightning_coll.comm.control import ControlChannel
from lightning_coll.comm.groups import groups
from lightning_coll.engines.gradients import replicas, sharded_state
from lightning_coll.engines.gradients.elementwise import is_elementwise
from lightning_coll.engines.gradients.norms import whole_norm
from lightning_coll.local.digest import tree_digest
from lightning_coll.strategy.internals.lr_finder import share_loss_with_finder
from lightning_coll.strategy.parts.part import Part

if TYPE_CHECKING:
    from lightning_coll.strategy.coll_strategy import CollStrategy

Closure = Callable[[], Any]


class _Vetoed(Exception):
    """Leaves the optimizer's step from inside its closure."""


class GradientMode(Part):
    """How gradients and weights are kept in step. The strategy hands each of these calls to its one mode."""

    def __init__(self, strategy: "CollStrategy") -> None:
        super().__init__(strategy)
        self.vetoes: list[Callable[[Optimizer], bool]] = []
        """Asked once the gradients are averaged. True, which must be the answer of every rank, skips the step."""
        self.replicas_agree = True
        self.accumulating = False
        self._ends_in_local_pass = False
        self._buffers: replicas.SharedBuffers | None = None

    @property
    def module(self) -> LightningModule:
        assert self.strategy.lightning_module is not None
        return self.strategy.lightning_module

    @property
    def wire(self) -> Wire:
        """The data channel of the ranks whose gradients are averaged."""
        return groups.world.wire

    @property
    def control(self) -> ControlChannel:
        return groups.world.control

    @property
    def scaler(self) -> Any:
        return getattr(self.strategy.precision_plugin, "scaler", None)

    @property
    def fitting(self) -> bool:
        return self.trainer.state.fn == TrainerFn.FITTING

    # Start and end

    @override
    def before_setup(self) -> None:
        replicas.check_same_shapes(self.module, groups.world.control)

    def prepare_model(self) -> None:
        """When fitting: the model is on its device, and the optimizers come next."""
        self._buffers = replicas.SharedBuffers(self.module)
        tensors = [*replicas.shared_parameters(self.module), *self._buffers.tensors()]
        replicas.broadcast(tensors, groups.world.wire, "first weights")

    @override
    def after_setup(self) -> None:
        if not self.fitting:
            return
        plugin = self.strategy.precision_plugin
        if type(plugin) is MixedPrecision and self.scaler is None:
            # It refuses to clip for a fused optimizer, which is a problem only with a scaler.
            self.strategy.patches.set(plugin, "clip_gradients", Precision.clip_gradients.__get__(plugin))
        for optimizer in self.strategy.optimizers:
            if self.is_sharded(optimizer):  # by an earlier fit, along that one's buckets
                sharded_state.make_whole(optimizer, groups.world.control)
        self.prepare_training()

    def prepare_training(self) -> None:
        """When fitting: the optimizers exist."""

    @override
    def on_train_start(self) -> None:
        self._buffers = replicas.SharedBuffers(self.module)  # hooks may have added some, as quantization does
        share_loss_with_finder(self.trainer, self.strategy.patches, groups.world.control)

    @override
    def on_evaluation_start(self) -> None:
        self.finish_weights()
        self.share_buffers()

    @override
    def on_train_end(self) -> None:
        self.finish_weights()
        self.share_buffers()

    @override
    def teardown(self) -> None:
        self._buffers = None
        self.vetoes.clear()

    # One step

    def after_training_step(self, output: Any) -> Any:
        """Return what Lightning is to take as the step's output."""
        return output

    @contextmanager
    def accumulate(self) -> Iterator[None]:
        """No optimizer step follows the backward passes in this block."""
        outer, self.accumulating = self.accumulating, True
        try:
            yield
        finally:
            self.accumulating = outer

    def optimizer_step(self, optimizer: Optimizer, closure: Closure, step: Callable[[Closure], Any]) -> Any:
        def complete_closure() -> Any:
            loss = closure()
            self.before_update(optimizer)
            if any([veto(optimizer) for veto in self.vetoes]):  # noqa: C419  each may be a collective
                raise _Vetoed
            return self.loss_for(optimizer, loss)

        try:
            return step(complete_closure)
        except _Vetoed:
            return None

    def before_update(self, optimizer: Optimizer) -> None:
        """The closure has run. Afterwards the gradients are averaged and the buffers are equal."""

    def loss_for(self, optimizer: Optimizer, loss: Any) -> Any:
        """The closure's result. An optimizer such as LBFGS steers by it, so every rank must see the same."""
        if isinstance(loss, Tensor) and not is_elementwise(optimizer, self.options.elementwise_optimizers or ()):
            loss = loss.detach().to(self.strategy.root_device, copy=True)
            replicas.average([loss], self.wire, "loss for the optimizer")
        return loss

    def share_buffers(self) -> None:
        if self._buffers is not None:
            replicas.broadcast(self._buffers.tensors(), self.wire, "buffers")

    def finish_weights(self) -> None:
        """Wait for weights that are still being gathered."""

    def grad_norm(self, params: list[Tensor]) -> Tensor:
        gradients = [param.grad for param in params]
        if self._ends_in_local_pass:
            pairs = [(p, g) for p, g in zip(params, gradients, strict=True) if p.requires_grad]
            copies = [torch.zeros_like(p) if g is None else g.to_dense().clone() for p, g in pairs]
            self.control.vote("grad_norm")
            replicas.average(copies, self.wire, "grad_norm")
            gradients = [*copies]
        return whole_norm([g for g in gradients if g is not None], self.strategy.root_device)

    # State

    def is_sharded(self, optimizer: Optimizer) -> bool:
        """Whether this rank holds only a share of ``optimizer``'s state."""
        return sharded_state.cut_along(optimizer) is not None

    def gather_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if self.strategy.failing:
            return {**optimizer.state_dict(), "state": {}}
        return sharded_state.gather_state(optimizer, groups.world.control, self.strategy.files.host_tensor)

    def load_optimizers(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self.strategy.optimizers, checkpoint["optimizer_states"], strict=False):
            self.load_optimizer(optimizer, state)

    def load_optimizer(self, optimizer: Optimizer, state: Mapping[str, Any]) -> None:
        sharded_state.load_state(optimizer, state, None)

    def module_state(self) -> dict[str, Any]:
        self.finish_weights()
        return self.module.state_dict()

    def state_digest(self) -> str:
        control = groups.world.control
        control.vote("state_digest")
        weights = self.module_state()
        optimizers = [self.strategy.optimizer_state(optimizer) for optimizer in self.strategy.optimizers]
        digest = ""
        if groups.world.rank == 0:
            # Merely looking up a parameter's state leaves an empty entry.
            optimizers = [{**o, "state": {k: v for k, v in o.get("state", {}).items() if v}} for o in optimizers]
            digest = tree_digest([weights, optimizers])
        return control.broadcast("state_digest", digest, control.ranks[0])
