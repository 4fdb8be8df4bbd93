"""The strategy: it orders the adapters and delegates to them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
from lightning.fabric.plugins import CheckpointIO, ClusterEnvironment
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.plugins import Precision
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_coll.engines.checkpoints.format import STATE_KEY
from lightning_coll.engines.options import Options
from lightning_coll.engines.parallel.sharded_state import is_sharded
from lightning_coll.engines.watchdog import long_work
from lightning_coll.fabric.common.connection import Connection, export_own_layout
from lightning_coll.strategy.adapter import Adapter
from lightning_coll.strategy.checkpoints.adapter import CheckpointAdapter
from lightning_coll.strategy.context import RunContext
from lightning_coll.strategy.data.adapter import DataAdapter
from lightning_coll.strategy.hydra_jobs.adapter import HydraAdapter
from lightning_coll.strategy.lightning_subclasses import DDPBase, replace_environment
from lightning_coll.strategy.metrics.adapter import MetricsAdapter
from lightning_coll.strategy.metrics.evaluation import Evaluation
from lightning_coll.strategy.parallel.adapter import ParallelAdapter
from lightning_coll.strategy.parallel.masters import MastersAdapter
from lightning_coll.strategy.preemption.adapter import PreemptionAdapter
from lightning_coll.strategy.preemption.evaluation_stop import EvaluationStop
from lightning_coll.strategy.preemption.launchers import ForwardingLauncher
from lightning_coll.strategy.process.adapter import ProcessAdapter
from lightning_coll.strategy.process.determinism import Determinism
from lightning_coll.strategy.resume.adapter import ResumeAdapter
from lightning_coll.strategy.resume.rescue import Rescue
from lightning_coll.strategy.watchdog.adapter import WatchdogAdapter
from lightning_coll.strategy.watchdog.loops import around_each_run
from lightning_coll.strategy.watchdog.recovery import Recovery

T = TypeVar("T")


class CollStrategy(DDPBase):
    """Data-parallel training that replaces ``strategy="ddp"``, with the LightningModule unchanged.

    Args:
        grad_sync: ``"all_reduce"``, ``"reduce_scatter"`` (sharded gradients and optimizer state), ``"local_sgd"``
            (ranks train alone between averages) or ``"torch_ddp"`` (torch's own wrapper).
        shard_gradients: ``False`` keeps whole local gradients and exchanges once per step (ZeRO-1).
        bucket_mb: Gradients travel in buckets of about this many MiB. ``None`` is 25, or more on many ranks.
        compression: ``"bf16"`` or ``"fp16"`` to send 16 bits, or ``"powersgd"``. All are lossy.
        powersgd_rank: Rank of PowerSGD's approximation.
        overlap_param_gather: Gather updated weights under the next forward pass.
        elementwise_optimizers: Further optimizer classes, or their names, that are safe to shard.
        whole_tensor_optimizers: Further optimizer classes, or their names, that update each tensor on its own, as Muon
            and Adafactor do. One rank owns each tensor.
        master_weights: With ``precision="bf16-true"``, update float32 copies of the weights, sharded like the state.
        sync_every: Optimizer steps between averages under ``"local_sgd"``.
        outer_lr: Learning rate of the outer step under ``"local_sgd"``. 1 with no momentum is a plain average.
        outer_momentum: Nesterov momentum of that outer step.
        outer_delay: Optimizer steps, at most ``sync_every``, that run while an average travels. 0 waits for it.
        sites: Names of groups whose ranks still average gradients every step under ``"local_sgd"``.
        deterministic: ``None`` leaves torch alone. ``True``, ``"warn"`` and ``False`` set its deterministic mode.
            ``"invariant"`` gives the same bits on every world size up to ``micro_batches_per_step``.
        seed: Root of the sample order and random streams. Default: ``seed_everything``'s, else drawn and logged.
        random_streams: ``"per_rank"`` gives each batch's step draws of its own. With ``"shared"``, all ranks draw
            the same numbers in a step, as they do under ``ddp`` after ``seed_everything``.
        micro_batches_per_step: Batches in one optimizer step over all ranks. It sets the accumulation.
        loss_weight_key: The key of ``training_step``'s result that weights its loss, such as a count of tokens.
        uneven_data: ``"use_all"`` trains on every batch when ranks have unequal numbers. ``"stop"`` ends the epoch
            when the first rank runs out.
        pin_cpus: ``"auto"``, ``False``, or one list of CPUs per local rank.
        num_threads: torch's CPU threads per rank.
        groups: Named groups to create, as ``{"name": [global ranks]}``.
        exact_eval: Keep repeated evaluation samples out of ``self.log`` and torchmetrics.
        hang_timeout_s: End the job after this long without progress. ``None`` turns the watchdog off.
        timeout: The backend's own limit on one collective, as seconds or a timedelta. By default the watchdog's.
        bucket_cap_mb: torch's name for ``bucket_mb``.
        broadcast_buffers: ``False`` leaves each rank its own buffers, such as BatchNorm's statistics.
        find_unused_parameters: Passed to torch's wrapper. The other modes always handle unused parameters.
        gradient_as_bucket_view: Passed to torch's wrapper. In the other modes gradients always lie in the buckets.
        static_graph: Passed to torch's wrapper. The other modes need no such promise.
        ddp_kwargs: Further arguments for torch's wrapper. They may also be given as keywords.

    The remaining arguments are those of :class:`~lightning.pytorch.strategies.DDPStrategy`.
    """

    strategy_name = "coll"

    def __init__(
        self,
        *,
        grad_sync: str = "all_reduce",
        shard_gradients: bool = True,
        bucket_mb: float | None = None,
        compression: str | None = None,
        powersgd_rank: int = 4,
        overlap_param_gather: bool = False,
        elementwise_optimizers: Sequence[str | type] | None = None,
        whole_tensor_optimizers: Sequence[str | type] | None = None,
        master_weights: bool = False,
        sync_every: int = 16,
        outer_lr: float = 1.0,
        outer_momentum: float = 0.0,
        outer_delay: int = 0,
        sites: Sequence[str] | None = None,
        deterministic: bool | str | None = None,
        seed: int | None = None,
        random_streams: str = "per_rank",
        micro_batches_per_step: int | None = None,
        loss_weight_key: str | None = None,
        uneven_data: str = "use_all",
        pin_cpus: bool | str | Sequence[Sequence[int]] = "auto",
        num_threads: int | None = None,
        groups: Mapping[str, Sequence[int]] | None = None,
        exact_eval: bool = True,
        hang_timeout_s: float | None = 1800.0,
        timeout: float | timedelta | None = None,
        start_method: str = "popen",
        bucket_cap_mb: float | None = None,
        broadcast_buffers: bool = True,
        find_unused_parameters: bool = True,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        model_averaging_period: int | None = None,
        ddp_kwargs: Mapping[str, Any] | None = None,
        process_group_backend: str | None = None,
        ddp_comm_state: object | None = None,
        ddp_comm_hook: Callable[..., Any] | None = None,
        ddp_comm_wrapper: Callable[..., Any] | None = None,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        **kwargs: Any,
    ) -> None:
        self.options = Options.from_arguments(locals(), kwargs)
        self.options.check_ddp_hook(ddp_comm_hook, ddp_comm_state, ddp_comm_wrapper)
        super().__init__(
            accelerator=accelerator,
            parallel_devices=parallel_devices,
            cluster_environment=cluster_environment,
            checkpoint_io=checkpoint_io,
            precision_plugin=precision_plugin,
            ddp_comm_state=ddp_comm_state,
            ddp_comm_hook=ddp_comm_hook,
            ddp_comm_wrapper=ddp_comm_wrapper,
            model_averaging_period=self.options.model_averaging_period,
            process_group_backend=process_group_backend,
            timeout=self.options.group_timeout,
            start_method=self.options.start_method,  # type: ignore[arg-type]
        )
        self._build_adapters()

    def _build_adapters(self) -> None:
        context = self.context = RunContext(self, self.options)
        self.connection = Connection(self.options, environment_was_given=self.cluster_environment is not None)
        self.process = ProcessAdapter(context)
        self.hydra_jobs = HydraAdapter(context)
        self.checkpoints = CheckpointAdapter(context, plugin=partial(getattr, self, "checkpoint_io"))
        self.parallel = ParallelAdapter(context, set_model=partial(setattr, self, "model"))
        self.recovery = Recovery(context, self.parallel.finish_weights)
        self.watchdog = WatchdogAdapter(context, self.recovery, self.process.run_folder, self.hydra_jobs.runs_a_sweep)
        self.data = DataAdapter(context, self.parallel)
        self.evaluation = Evaluation(context)
        self.metrics = MetricsAdapter(context, self.evaluation, self.data.is_stand_in, self.data.real_ranks)
        preemption = PreemptionAdapter(context, self.checkpoints.flush)
        resume = ResumeAdapter(context, self.data, self.parallel)
        context.is_failing = self.recovery.is_failing
        self._adapters: list[Adapter] = [
            Determinism(context, self.process_group_backend),
            self.process,
            self.recovery,
            self.watchdog,
            self.hydra_jobs,
            self.checkpoints,
            self.parallel,
            MastersAdapter(context),
            self.data,
            resume,
            Rescue(context, resume, self.parallel, self.checkpoints, preemption, self.recovery),
            self.evaluation,
            self.metrics,
            preemption,
            EvaluationStop(context, preemption, self.parallel.finish_weights),
        ]

    @override
    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        # In mid-run, as for a spawned loader worker, the adapters hold threads and connections.
        if self.context.patches or self.recovery.patches or self.watchdog.is_active:
            state = {name: value for name, value in state.items() if not isinstance(value, Adapter | RunContext)}
            del state["_adapters"]
        return state

    @override
    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_adapters" not in state:
            self._build_adapters()

    def _each_adapter(self, hook: Callable[..., None], *args: Any) -> None:
        for adapter in self._adapters:
            getattr(adapter, hook.__name__)(*args)

    # What users call

    @torch.compiler.disable
    def grad_norm(self, optimizer: Optimizer | None = None) -> Tensor:
        """The 2-norm of the averaged gradient, of all parameters or of ``optimizer``'s. Call it on every rank."""
        return self.parallel.core.grad_norm(optimizer)

    @torch.compiler.disable
    def state_digest(self) -> str:
        """A hash of parameters, buffers and optimizer state, whatever the sharding. Call it on every rank."""
        return self.parallel.core.state_digest(self.optimizer_state)

    def gather_predictions(
        self, outputs: Any, *, index: Callable[[Any], Any] | None = None, all_ranks: bool = False
    ) -> Any:
        """Join each rank's ``outputs`` of ``trainer.predict``, in the dataset's order. Call it on every rank.

        ``index`` gives the positions or ids of the samples in one batch's output, where the loader does not. Rank 0
        gets the result and the others ``None``, unless ``all_ranks``.
        """
        return self.evaluation.predictions.gather(outputs, index, all_ranks)

    def long_work(self, seconds: float) -> AbstractContextManager[None]:
        """Tell the watchdog that the block may keep the other ranks waiting for up to ``seconds``."""
        return long_work.announced(seconds)

    @property
    def micro_batch_index(self) -> int:
        """The current training batch's position in the epoch, counted over all ranks."""
        return self.data.micro_batch_index

    @property
    def is_stand_in(self) -> bool:
        """Whether this rank's current training batch only fills a round, and has weight zero."""
        return self.data.is_stand_in()

    # Start and end

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}  # Lightning's takes all hosts to be equal

    @override
    def on_launcher_configured(self) -> None:
        self.connection.choose_environment(self, replace_environment)  # each of these two may replace the launcher
        ForwardingLauncher.replace_stock(self)
        self._each_adapter(Adapter.configure_launcher, self)
        around_each_run(self, self._run_supervised)

    def _run_supervised(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        return self.watchdog.run(function, *args, **kwargs)  # a pickled strategy may have new adapters

    @override
    def setup_environment(self) -> None:
        self.set_world_ranks()
        export_own_layout(self)
        self._each_adapter(Adapter.before_process_group)
        self.set_group_timeout(self.options.group_timeout)
        self.connection.connect(self, super().setup_environment)
        self._each_adapter(Adapter.after_process_group)

    @override
    def setup_distributed(self) -> None:
        self.connection.open_world(self)
        super().setup_distributed()

    @override
    def setup(self, trainer: Trainer) -> None:
        self._each_adapter(Adapter.before_setup)
        super().setup(trainer)
        self._each_adapter(Adapter.after_setup)

    @override
    def configure_ddp(self) -> None:
        self.parallel.setup_module(self.wrap_in_ddp)

    @override
    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        self._each_adapter(Adapter.on_exception, exception)

    @override
    def teardown(self) -> None:
        with ExitStack() as steps:  # in reverse, and each even if another fails
            steps.enter_context(self.parallel.own_shares())
            steps.callback(self.recovery.after_teardown)
            steps.callback(self.watchdog.after_teardown)
            steps.callback(super().teardown)
            steps.callback(self.context.end_run)
            for adapter in self._adapters:
                steps.callback(adapter.teardown)
            self.recovery.before_teardown()

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        """Importing the package registers our names; the inherited method would claim ``"ddp"``."""

    # The loops

    @override
    def process_dataloader(self, dataloader: object) -> object:
        for adapter in self._adapters:
            dataloader = adapter.process_dataloader(dataloader)
        return dataloader

    @override
    def on_train_start(self) -> None:
        self._each_adapter(Adapter.on_train_start)

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._each_adapter(Adapter.on_train_batch_start, batch, batch_idx)

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self.parallel.training_step(super().training_step, *args, **kwargs)

    @override
    def block_backward_sync(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return self.parallel.no_sync()

    @override
    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        step = super().optimizer_step
        return self.parallel.core.step(optimizer, closure, lambda whole: step(optimizer, whole, model, **kwargs))

    @override
    def on_train_end(self) -> None:
        self._each_adapter(Adapter.on_train_end)

    @override
    def on_validation_start(self) -> None:
        self._each_adapter(Adapter.on_evaluation_start)

    @override
    def on_validation_end(self) -> None:
        self._each_adapter(Adapter.on_evaluation_end)

    on_test_start = on_predict_start = on_validation_start
    on_test_end = on_predict_end = on_validation_end

    # Checkpoints

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self.parallel.core.module_state()

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        optimizer = optimizer.optimizer if isinstance(optimizer, LightningOptimizer) else optimizer
        if is_sharded(optimizer):
            return self.parallel.core.optimizer_state(optimizer, self.checkpoints.host_tensor)
        return super().optimizer_state(optimizer)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        self.parallel.load_optimizers(checkpoint)
        with self.parallel.own_shares():
            self.move_optimizers_to_device()

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        self.recovery.check_can_save()
        checkpoint[STATE_KEY] = {}
        if self.checkpoints.in_parent:  # no adapter has run in this process, so none has state to add
            self.hydra_jobs.on_save_checkpoint(checkpoint)
            return self.checkpoints.save_in_parent(checkpoint, filepath, storage_options)
        self._each_adapter(Adapter.on_save_checkpoint, checkpoint)
        self.checkpoints.save(checkpoint, filepath, storage_options)

    @override
    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        checkpoint = self.checkpoints.load(checkpoint_path, weights_only)
        self._each_adapter(Adapter.on_load_checkpoint, checkpoint)
        return checkpoint

    @override
    def remove_checkpoint(self, filepath: Any) -> None:
        self.checkpoints.remove(filepath)

    # Collectives

    @override
    @torch.compiler.disable
    def barrier(self, name: str | None = None) -> None:
        if not self.context.cut_off:
            self.context.control.all_max(f"barrier({name})" if name else "barrier")

    @override
    @torch.compiler.disable
    def broadcast(self, obj: T, src: int = 0) -> T:
        if self.context.cut_off:
            return obj
        return self.context.control.broadcast(f"strategy.broadcast(src={src})", obj, src)

    @override
    @torch.compiler.disable
    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if self.context.cut_off:
            return decision
        some_yes, some_no = self.context.control.all_max("reduce_boolean_decision", [bool(decision), not decision])
        return not some_no if all else bool(some_yes)

    @override
    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return self.metrics.reduce(tensor, group, reduce_op)

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        return self.metrics.all_gather(tensor, group, sync_grads)
