"""Whole gradients on every rank, averaged bucket by bucket while backward runs."""

from collections.abc import Callable, Hashable, Mapping
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_coll.comm.groups import groups
from lightning_coll.engines.gradients import replicas
from lightning_coll.engines.gradients.backward_end import around_each_backward
from lightning_coll.engines.gradients.buckets import Buckets, SparseGradient
from lightning_coll.engines.gradients.half_sum import HalfSum
from lightning_coll.engines.gradients.stores import Store, WholeStore
from lightning_coll.engines.gradients.sums import Sum
from lightning_coll.engines.gradients.synchronizer import Synchronizer
from lightning_coll.errors import ConfigError
from lightning_coll.strategy.modes.base import Closure, GradientMode
from lightning_coll.strategy.modes.gradient_readers import overriders
from lightning_coll.strategy.modes.idle_rank import IdleRank
from lightning_coll.strategy.parts.part import STATE_KEY

if TYPE_CHECKING:
    from lightning_coll.strategy.coll_strategy import CollStrategy


class Pass(Enum):
    """What becomes of one backward pass's gradients."""

    KEEP = auto()
    """They stay on this rank."""
    SEND = auto()
    """They are summed, but nobody may look yet."""
    PUBLISH = auto()


class AllReduce(GradientMode):
    """Also the base of every mode that uses our own buckets."""

    def __init__(self, strategy: "CollStrategy") -> None:
        super().__init__(strategy)
        self._sync: Synchronizer | None = None
        self._idle: IdleRank | None = None
        self._layout: dict[str, Any] | None = None
        self._optimizers: list[tuple[Optimizer, list[int]]] = []
        self._rounds: dict[Optimizer, int] = {}
        self._hooks: list[Any] = []
        self._stepping = self._window_opens = self._reads_each_pass = self._own_backward = False

    @property
    def sync(self) -> Synchronizer:
        assert self._sync is not None, "only while fitting"
        return self._sync

    # What the other modes change

    def make_sum(self) -> Sum:
        wire, compression = self.wire, self.options.compression
        return HalfSum(wire, compression) if compression else Sum(wire)

    def make_store(self, summation: Sum) -> Store:
        return self.make_whole_store(summation)

    def make_whole_store(self, summation: Sum) -> Store:
        return WholeStore(summation)

    def has_peers(self) -> bool:
        """If not, backward is left alone."""
        return self.wire.size > 1

    def while_accumulating(self) -> Pass:
        return Pass.PUBLISH if self._reads_each_pass and self.module.automatic_optimization else Pass.KEEP

    def adopt(self, optimizer: Optimizer) -> None:
        """``optimizer`` is new, or has new parameters."""

    def open_window(self) -> None:
        """Lightning has zeroed the gradients."""
        self.sync.forget()

    def fetch_late_gradients(self, kind: Pass) -> None:
        if kind is Pass.PUBLISH:  # else they leave with the next pass
            self.sync.settle()

    # Start and end

    @override
    def prepare_training(self) -> None:
        patches, plugin = self.strategy.patches, self.strategy.precision_plugin
        buckets = Buckets(self.options.bucket_mb, self.wire.rank, self.wire.size)
        self._sync = Synchronizer(buckets, WholeStore(self.make_sum()), self.control)
        self._sync.track(replicas.shared_parameters(self.module), lambda _: None)
        self._idle = IdleRank(self.trainer, patches, self._any_gradient)
        patches.wrap(plugin, "backward", self.backward)
        patches.wrap(plugin, "clip_gradients", self._clip)

    @override
    def on_train_start(self) -> None:
        """Callbacks have had their turn at the optimizers by now."""
        super().on_train_start()
        self._reads_each_pass = bool(overriders(self.trainer, "on_after_backward", "backward"))
        self._own_backward = bool(overriders(self.trainer, "backward"))
        self._follow_optimizers()
        self.sync.store = self.make_store(self.sync.store.summation)

    @override
    def teardown(self) -> None:
        if self._sync is not None:
            self._layout = self._current_layout()
            self._sync.close()
        while self._hooks:
            self._hooks.pop().remove()
        self._sync = self._idle = None
        self._optimizers, self._rounds, self._ends_in_local_pass = [], {}, False
        super().teardown()

    def _follow_optimizers(self) -> None:
        """Callbacks add or replace parameters, and swap optimizers, at any time."""
        optimizers = self.strategy.optimizers
        outline = [(o, list(map(id, replicas.parameters_of(o)))) for o in optimizers]
        if outline == self._optimizers:
            return
        self._optimizers = outline
        names = replicas.trained_parameters(self.module, optimizers)
        replicas.broadcast([p for p in names if p not in self.sync.names], groups.world.wire, "new parameters")
        held = [set(replicas.parameters_of(optimizer)) for optimizer in optimizers]

        def holders(param: Tensor) -> Hashable:
            return tuple(param in params for params in held)

        self.sync.track(names, holders)
        for optimizer in optimizers:
            if optimizer not in self._rounds and not self.module.automatic_optimization:
                self._hooks.append(optimizer.register_step_pre_hook(self._before_bare_step))
            self._rounds.setdefault(optimizer, self.sync.rounds)
            self.adopt(optimizer)

    # One step

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._window_opens = self.module.automatic_optimization and not batch_idx % self.trainer.accumulate_grad_batches
        self._follow_optimizers()

    @override
    def after_training_step(self, output: Any) -> Any:
        assert self._idle is not None
        return self._idle.stand_in(output, self.strategy.root_device)

    def backward(self, run: Callable[..., None], loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """In place of the precision plugin's, so that ``on_after_backward`` comes after the exchange."""
        if not self.has_peers():
            return run(loss, *args, **kwargs)
        self.finish_weights()
        if self._window_opens:
            self._window_opens = False
            self.open_window()
        kind = self.while_accumulating() if self.accumulating else Pass.PUBLISH
        self._ends_in_local_pass = kind is Pass.KEEP
        try:
            if kind is Pass.KEEP:
                self.sync.defer(loss)
                run(loss, *args, **kwargs)
            elif self._own_backward:  # it may read the gradients as soon as its own loss.backward() returns
                with around_each_backward(loss, lambda: self.sync.start(loss), lambda: self._finish(kind)):
                    run(loss, *args, **kwargs)
            else:
                self.sync.start(loss)
                run(loss, *args, **kwargs)
                self._finish(kind)
        except SparseGradient as sparse:
            raise self._refusal(sparse) from None
        finally:
            self.sync.reducer.abandon()

    def _finish(self, kind: Pass) -> None:
        manual = not self.module.automatic_optimization
        if self.sync.finish(may_skip=manual) if kind is Pass.PUBLISH else self.sync.finish_partly():
            self.fetch_late_gradients(kind)

    @override
    def optimizer_step(self, optimizer: Optimizer, closure: Closure, step: Callable[[Closure], Any]) -> Any:
        self._follow_optimizers()
        self._stepping = True
        try:
            return super().optimizer_step(optimizer, closure, step)
        finally:
            self._stepping = False

    @override
    def before_update(self, optimizer: Optimizer) -> None:
        self._settle(optimizer)
        self._rounds[optimizer] = self.sync.rounds
        self.share_buffers()

    def _clip(self, clip: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        """User code may have run a backward pass of its own since the last exchange."""
        self._settle(None)
        clip(optimizer, *args, **kwargs)

    def _settle(self, optimizer: Optimizer | None) -> None:
        if self.has_peers() and self._holds_local_gradients(optimizer):
            try:
                self.sync.settle()
            except SparseGradient as sparse:
                raise self._refusal(sparse) from None
        self._ends_in_local_pass = False

    @override
    def loss_for(self, optimizer: Optimizer, loss: Any) -> Any:
        assert self._idle is not None
        return None if self._idle.all_are_idle() else super().loss_for(optimizer, loss)

    def _before_bare_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not self._stepping:  # user code has gone round Lightning's wrapper
            self.before_update(optimizer)

    def _holds_local_gradients(self, optimizer: Optimizer | None) -> bool:
        """Given the ``optimizer`` that is about to step, it also counts if no pass was averaged since its last step."""
        sync = self.sync
        if self.module.automatic_optimization and (optimizer is None or not self._own_backward):
            return not sync.is_settled
        # Here user code may also assign gradients itself, and on some ranks only.
        no_pass = optimizer is not None and sync.rounds == self._rounds.get(optimizer)
        unseen = any(p not in sync.buckets.places and p.requires_grad and p.grad is not None for p in sync.names)
        local = not sync.is_settled or no_pass or unseen or sync.holds_assigned_gradients()
        return bool(self.control.vote("clip_gradients" if optimizer is None else "optimizer step", [local])[0])

    def _any_gradient(self) -> bool:
        return self.sync.store.has_gradients() or any(param.grad is not None for param in self.sync.names)

    def _refusal(self, sparse: SparseGradient) -> ConfigError:
        return ConfigError(
            f"Rank {self.strategy.global_rank}: the gradient of {self.sync.names[sparse.args[0]]!r} is sparse, and "
            "does not fit a flat bucket. Use CollStrategy(grad_sync='torch_ddp'), or build the layer with sparse=False."
        )

    # Checkpoints

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if layout := self._layout if self._sync is None else self._current_layout():
            checkpoint[STATE_KEY]["buckets"] = layout

    @override
    def load_optimizers(self, checkpoint: Mapping[str, Any]) -> None:
        self.finish_weights()
        self._follow_optimizers()
        self.sync.forget()
        if layout := checkpoint.get(STATE_KEY, {}).get("buckets"):
            self.sync.restore_layout(layout["names"], as_is=layout["mb"] == self.options.bucket_mb)
        super().load_optimizers(checkpoint)

    def _current_layout(self) -> dict[str, Any]:
        return {"mb": self.options.bucket_mb, "names": self.sync.layout()}
