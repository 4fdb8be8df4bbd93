"""Drives ``DataParallel`` from the Trainer's loops."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from statistics import fmean
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_coll.engines.checkpoints.format import STATE_KEY
from lightning_coll.engines.parallel.data_parallel import DataParallel
from lightning_coll.engines.parallel.invariance import refuse
from lightning_coll.engines.parallel.model_view import ModelView
from lightning_coll.engines.parallel.options import LoopTraits
from lightning_coll.engines.parallel.sharded_state import own_shares
from lightning_coll.process.packages import package_of
from lightning_coll.strategy import lightning_names as names
from lightning_coll.strategy import lightning_versions as versions
from lightning_coll.strategy.adapter import Adapter
from lightning_coll.strategy.context import RunContext
from lightning_coll.strategy.loop_events import Order
from lightning_coll.strategy.parallel.weighting import Weighting

_AFTER_EACH_PASS = "backward", "on_after_backward"
_AROUND_THE_STEP = (
    "on_before_optimizer_step",
    "configure_gradient_clipping",
    "clip_gradients",
    "optimizer_step",
    "on_before_zero_grad",
    "optimizer_zero_grad",
)
_PLUGIN_METHODS = "post_backward", "optimizer_step", "clip_gradients", "clip_grad_by_norm", "clip_grad_by_value"


class ParallelAdapter(Adapter):
    """``set_model`` chooses ``trainer.model``: in ``fit`` torch's wrapper or a view in its place, else the module."""

    def __init__(self, context: RunContext, set_model: Callable[[Any], None]) -> None:
        super().__init__(context)
        self._set_model = set_model
        self._core: DataParallel | None = None
        self._weighting: Weighting | None = None

    @property
    def core(self) -> DataParallel:
        """The module's core, told of what callbacks may change at any time. It outlives ``fit``, for a later save."""
        core, context, module = self._core, self.context, self.context.module
        if core is None or core.module is not module:
            manual, failing = partial(_is_manual, module), partial(getattr, context, "failing")
            loop = LoopTraits(is_manual=manual, is_failing=failing, moving_averages=self._moving_averages)
            core = self._core = DataParallel(module, (), self.options.for_core(), context.device, loop)
        core.optimizers = context.optimizers
        return core

    @property
    def scaler(self) -> Any:
        return getattr(self.trainer.precision_plugin, "scaler", None)

    @property
    def _callbacks(self) -> list[Callback]:
        return self.trainer.callbacks  # type: ignore[attr-defined]

    # Start and end

    @override
    def before_setup(self) -> None:
        # A spawned rank's core may have come from its parent.
        if self.trainer.state.fn == TrainerFn.FITTING or self.core.device != self.context.device:
            self._core = None
        self.core.check_module()

    def setup_module(self, wrap: Callable[[dict[str, Any]], Any]) -> None:
        core = self.core
        core.setup_module(wrap)
        if core.wrapper is None:
            self._set_model(ModelView(core.module, core))

    @override
    def after_setup(self) -> None:
        if self.trainer.state.fn != TrainerFn.FITTING:
            return
        core, events = self.core, self.context.events
        if self.options.invariant:
            self._prepare_invariance()
        core.setup_optimizers(scales_loss=self.scaler is not None)
        if self.scaler is not None and self.options.grad_sync == "reduce_scatter":
            self.context.patches.wrap(self.scaler, "_unscale_grads_", core.unscale_grads)
        events.optimization.around(Order.PARALLEL, partial(self._optimize, core))
        events.backward.around(Order.PARALLEL, partial(_backward, core))
        events.after_backward_hooks.around(Order.PARALLEL, partial(_after_backward, core))
        events.clip.around(Order.PARALLEL, partial(self._clip, core))
        if self.options.grad_sync == "reduce_scatter" or self.options.invariant:
            events.clip_by_norm.around(Order.PARALLEL, partial(_clip_shards, core, False))
        if self.options.grad_sync == "reduce_scatter":
            events.clip_by_value.around(Order.PARALLEL, partial(_clip_shards, core, True))
        if core.local_sgd:
            events.train_end_hooks.before(Order.PARALLEL, core.local_sgd.borrow_average)
        self._weighting = Weighting(self.context, core, scales_loss=self.scaler is not None)

    def _prepare_invariance(self) -> None:
        for hook in _overriders(self.trainer, "on_after_backward", "backward"):
            way_out = "Use on_before_optimizer_step, or set reads_gradients = False on that class if it reads none"
            refuse(f"{hook}, which sees sums over as many batches as there are ranks", way_out)
        if any(isinstance(callback, StochasticWeightAveraging) for callback in self._callbacks):
            refuse("StochasticWeightAveraging, which changes the accumulation", "Use WeightAveraging")

    @override
    def on_train_start(self) -> None:
        """Callbacks have had their turn at the optimizers by now."""
        trainer, loop = self.trainer, self.core.loop
        loop.reads_each_pass = bool(_overriders(trainer, *_AFTER_EACH_PASS))
        loop.own_backward = bool(_overriders(trainer, "backward"))
        loop.gradient_readers = _gradient_readers(trainer)
        self.core.start()
        for callback in self._callbacks:  # the finder trains with a list of its own
            if isinstance(callback, names.LearningRateRecorder):
                self.context.patches.wrap(callback, "on_train_batch_end", self._give_finder_the_mean_loss)

    @override
    def on_train_end(self) -> None:
        self.weighting.weights.end()
        self.core.end()

    @override
    def teardown(self) -> None:
        self._weighting = None
        if self._core is not None:
            # Lightning itself unwraps torch's wrapper.
            self._set_model(self.context.module if self._core.wrapper is None else self._core.wrapper)
            self._core.close()

    # The weight of a batch. Each call comes between the fetch and ``training_step``, and holds for that batch.

    @property
    def weighting(self) -> Weighting:
        assert self._weighting is not None
        return self._weighting

    def stand_in(self) -> None:
        """This rank's batch has weight zero. It runs, so that collectives meet."""
        self.weighting.stand_in()

    def average_over(self, count: int) -> None:
        """On all ranks: the step that this batch ends has ``count`` batches, over the ranks that average together.

        Under manual optimization it counts this round alone. With none, there is no update.
        """
        self.weighting.average_over(count)

    def add_in_order(self, ranks: Sequence[int]) -> None:
        """On all ranks: the invariant sum takes the batches of ``ranks`` alone, in that order."""
        self.weighting.add_in_order(ranks)

    # One batch

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        core = self.core
        core.begin_batch(
            opens_window=not core.loop.is_manual() and not batch_idx % self.trainer.accumulate_grad_batches
        )

    def no_sync(self) -> AbstractContextManager[None]:
        return self._core.no_sync() if self._core else nullcontext()

    def training_step(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        core = self.core
        with core.graph_splits or nullcontext():
            loss = run(*args, **kwargs)
        if core.loop.is_manual():  # Lightning resets the wrapper's require_backward_grad_sync here
            core.sync.accumulating = False
        return core.loss_or_stand_in(loss)

    def _optimize(self, core: DataParallel, run: Callable[..., Any], *args: Any) -> Any:
        with core.local_steps(lambda: self.trainer.global_step):
            output = run(*args)
        return {} if core.bucketed and core.bucketed.is_idle else output

    def _clip(self, core: DataParallel, clip: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        core.sync_gradients()
        plugin = self.trainer.precision_plugin
        if type(plugin) is MixedPrecision and self.scaler is None:
            # It refuses to clip for a fused optimizer, which is a problem only with a scaler.
            clip = partial(Precision.clip_gradients, plugin)
        clip(*args, **kwargs)

    def _give_finder_the_mean_loss(self, hook: Any, trainer: Trainer, module: Any, output: Any, *args: Any) -> None:
        losses = self.context.control.gather("learning-rate finder", output["loss"].item() if output else None)
        known = [loss for loss in losses if loss is not None]
        hook(trainer, module, {"loss": torch.tensor(fmean(known), dtype=torch.float64)} if known else {}, *args)

    def finish_weights(self) -> None:
        """Wait for weights that are still being gathered."""
        if self._core is not None:
            self._core.finish_weights()

    @override
    def on_evaluation_start(self) -> None:
        self.core.begin_evaluation()
        if self.core.wrapper is not None:
            self._set_model(ModelView(self.core.module, self.core))

    @override
    def on_evaluation_end(self) -> None:
        self.core.end_evaluation()
        if self.core.wrapper is not None:
            self._set_model(self.core.wrapper)

    # Checkpoints

    def own_shares(self) -> AbstractContextManager[None]:
        """In this block ``optimizer.state`` is what this rank holds, and looking at it gathers nothing."""
        return own_shares(self.context.optimizers)

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        callbacks = [entry for entry in checkpoint.get("callbacks", {}).values() if isinstance(entry, dict)]
        saved = [checkpoint.get("state_dict", {}), *(entry.get("average_model_state") or {} for entry in callbacks)]
        precision = self.context.precision
        checkpoint[STATE_KEY] |= self.core.state_dict(checkpoint.get("optimizer_states"), precision, saved)

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._core is not None and self._core.local_sgd:
            self._core.local_sgd.forget_own()

    def load_optimizers(self, checkpoint: Mapping[str, Any]) -> None:
        if not self.context.optimizers:  # as before the first fit
            return
        state, weights = checkpoint.get(STATE_KEY, {}), checkpoint.get("state_dict", {})
        self.core.load_state_dict(state, checkpoint["optimizer_states"], weights, self.context.precision)

    def _moving_averages(self) -> dict[str, Tensor]:
        kinds = versions.AVERAGING_CALLBACKS
        models = [names.averaged_model(callback) for callback in self._callbacks if isinstance(callback, kinds)]
        sharded = [callback.averaged_buffers() for callback in self._callbacks if hasattr(callback, "averaged_buffers")]
        return {f"sharded.{name}": tensor for buffers in sharded for name, tensor in buffers.items()} | {
            f"{number}.{name}": tensor
            for number, model in enumerate(models)
            if model is not None
            for name, tensor in (*model.named_parameters(), *model.named_buffers())
        }


def _is_manual(module: LightningModule) -> bool:
    return not module.automatic_optimization


def _backward(core: DataParallel, run: Callable[..., None], loss: Tensor, *args: Any, **kwargs: Any) -> None:
    """Around the precision plugin's, so that ``on_after_backward`` comes after the exchange."""
    core.backward(loss, partial(run, loss, *args, **kwargs))


def _after_backward(core: DataParallel, run_hooks: Callable[..., Tensor], loss: Tensor, *args: Any) -> Tensor:
    sync = core.bucketed
    return loss.detach() if sync and sync.all_are_idle() else run_hooks(loss, *args)


def _clip_shards(
    core: DataParallel, by_value: bool, clip: Callable[..., None], optimizer: Optimizer, clip_val: float
) -> None:
    if not core.clip_shards(optimizer, clip_val, by_value):
        clip(optimizer, clip_val)


def _overriders(trainer: Trainer, *hooks: str) -> list[str]:
    """Which of ``hooks`` the module and the callbacks define, as ``Class.hook``, unless they disclaim gradients."""
    owners = [(trainer.lightning_module, LightningModule), *((callback, Callback) for callback in trainer.callbacks)]  # type: ignore[attr-defined]
    return [
        f"{type(owner).__name__}.{hook}"
        for owner, base in owners
        for hook in hooks
        if hasattr(base, hook)
        and getattr(getattr(owner, hook), "__func__", None) is not getattr(base, hook)
        and getattr(owner, "reads_gradients", True)
    ]


def _gradient_readers(trainer: Trainer) -> list[str]:
    """The user code for which gradients are best kept whole. Any other reader has them gathered when it asks."""
    readers = _overriders(trainer, *_AFTER_EACH_PASS, *_AROUND_THE_STEP)
    owners = [trainer.lightning_module, *trainer.callbacks]  # type: ignore[attr-defined]
    readers += [f"{type(each).__name__}.reads_gradients" for each in owners if getattr(each, "reads_gradients", False)]
    plugin: type[Precision] = type(trainer.precision_plugin)
    methods = [name for name in _PLUGIN_METHODS if package_of(getattr(plugin, name)) != "lightning"]
    return readers + [f"{plugin.__name__}.{name}" for name in methods]
