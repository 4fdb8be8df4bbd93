"""The strategy: it orders the parts and delegates to them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import fields
from datetime import timedelta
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

from lightning_coll.comm.control import ControlChannel
from lightning_coll.engines.gradients.replicas import parameters_of, trained_parameters
from lightning_coll.strategy.internals.base import DDPBase
from lightning_coll.strategy.modes import choose_mode
from lightning_coll.strategy.options import Options
from lightning_coll.strategy.parts.checkpoint_files import CheckpointFiles
from lightning_coll.strategy.parts.connection import Connection
from lightning_coll.strategy.parts.determinism import Determinism
from lightning_coll.strategy.parts.evaluation import Evaluation
from lightning_coll.strategy.parts.hydra_run import HydraRun
from lightning_coll.strategy.parts.metrics import Metrics
from lightning_coll.strategy.parts.part import STATE_KEY, Part
from lightning_coll.strategy.parts.preemption import Preemption
from lightning_coll.strategy.parts.process import ProcessSetup
from lightning_coll.strategy.parts.resume import Resume
from lightning_coll.strategy.parts.supervision import Supervision
from lightning_coll.strategy.parts.training_data import TrainingData
from lightning_coll.strategy.patches import Patches

T = TypeVar("T")


class CollStrategy(DDPBase):
    """Data-parallel training that replaces ``strategy="ddp"``, with the LightningModule unchanged.

    Args:
        grad_sync: ``"all_reduce"``, ``"reduce_scatter"`` (sharded gradients and optimizer state), ``"local_sgd"``
            (ranks train alone between averages) or ``"torch_ddp"`` (torch's own wrapper).
        shard_gradients: ``False`` keeps whole local gradients and exchanges once per step (ZeRO-1).
        bucket_mb: Gradients travel in buckets of about this many MiB.
        compression: ``"bf16"`` or ``"fp16"`` for 16 bits on the wire, or ``"powersgd"``. All are lossy.
        powersgd_rank: Rank of PowerSGD's approximation.
        overlap_param_gather: Gather updated weights under the next forward pass.
        elementwise_optimizers: Further optimizer classes, or their names, that are safe to shard.
        sync_every: Optimizer steps between averages under ``"local_sgd"``.
        outer_lr: Learning rate of the outer step under ``"local_sgd"``. 1 with no momentum is a plain average.
        outer_momentum: Nesterov momentum of that outer step.
        sites: Names of groups whose ranks still average gradients every step under ``"local_sgd"``.
        deterministic: ``None`` leaves torch alone. ``True``, ``"warn"`` and ``False`` set its deterministic mode.
            ``"invariant"`` gives the same bits on every world size that divides ``micro_batches_per_step``.
        seed: Root of the sample order and random streams. Default: ``seed_everything``'s, else drawn and logged.
        micro_batches_per_step: Batches in one optimizer step over all ranks. It sets the accumulation.
        pin_cpus: ``"auto"``, ``False``, or one list of CPUs per local rank.
        num_threads: torch's CPU threads per rank.
        groups: Named groups to create, as ``{"name": [global ranks]}``.
        exact_eval: Count each evaluation sample once, with no padding.
        hang_timeout_s: End the job after this long without progress. ``None`` turns the watchdog off.
        timeout: The backend's own limit on one collective, in seconds. By default the watchdog acts first.
        find_unused_parameters: Passed to torch's wrapper. The other modes always handle unused parameters.
        ddp_kwargs: Further arguments for torch's wrapper.

    The remaining arguments are those of :class:`~lightning.pytorch.strategies.DDPStrategy`.
    """

    strategy_name = "coll"

    def __init__(
        self,
        *,
        grad_sync: str = "all_reduce",
        shard_gradients: bool = True,
        bucket_mb: float = 25.0,
        compression: str | None = None,
        powersgd_rank: int = 4,
        overlap_param_gather: bool = False,
        elementwise_optimizers: Sequence[str | type] | None = None,
        sync_every: int = 16,
        outer_lr: float = 1.0,
        outer_momentum: float = 0.0,
        sites: Sequence[str] | None = None,
        deterministic: bool | str | None = None,
        seed: int | None = None,
        micro_batches_per_step: int | None = None,
        pin_cpus: bool | str | Sequence[Sequence[int]] = "auto",
        num_threads: int | None = None,
        groups: Mapping[str, Sequence[int]] | None = None,
        exact_eval: bool = True,
        hang_timeout_s: float | None = 1800.0,
        timeout: float | timedelta | None = None,
        start_method: str = "popen",
        find_unused_parameters: bool = True,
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
    ) -> None:
        arguments = locals()
        self.options = Options(**{option.name: arguments[option.name] for option in fields(Options)})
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
            process_group_backend=process_group_backend,
            start_method=self.options.start_method,  # type: ignore[arg-type]
        )
        self._build_parts()

    def _build_parts(self) -> None:
        self.patches = Patches()
        self.connection = Connection(self)
        self.determinism = Determinism(self)
        self.process = ProcessSetup(self)
        self.supervision = Supervision(self)
        self.hydra_run = HydraRun(self)
        self.files = CheckpointFiles(self)
        self.gradients = choose_mode(self)
        self.training_data = TrainingData(self)
        self.resume = Resume(self)
        self.evaluation = Evaluation(self)
        self.metrics = Metrics(self)
        self.preemption = Preemption(self)
        self._parts = [part for part in vars(self).values() if isinstance(part, Part)]

    @override
    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if self.patches:  # in mid-run, as for a spawned loader worker: the parts hold threads and connections
            state = {name: value for name, value in state.items() if not isinstance(value, Part | Patches)}
            del state["_parts"]
        return state

    @override
    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_parts" not in state:
            self._build_parts()

    def _each_part(self, hook: Callable[..., None], *args: Any) -> None:
        for part in self._parts:
            getattr(part, hook.__name__)(*args)

    # What users call

    @torch.compiler.disable
    def grad_norm(self, optimizer: Optimizer | None = None) -> Tensor:
        """The 2-norm of the averaged gradient, of all parameters or of ``optimizer``'s. Call it on every rank."""
        if optimizer is not None:
            return self.gradients.grad_norm(parameters_of(optimizer))
        return self.gradients.grad_norm(list(trained_parameters(self.gradients.module, self.optimizers)))

    @torch.compiler.disable
    def state_digest(self) -> str:
        """A hash of parameters, buffers and optimizer state, whatever the sharding. Call it on every rank."""
        return self.gradients.state_digest()

    def long_work(self, seconds: float) -> AbstractContextManager[None]:
        """Tell the watchdog that the block may keep the other ranks waiting for up to ``seconds``."""
        return self.supervision.long_work(seconds)

    @property
    def micro_batch_index(self) -> int:
        """The current training batch's position in the epoch, counted over all ranks."""
        return self.training_data.micro_batch_index

    # What the parts share

    @property
    def control(self) -> ControlChannel:
        """The world's control channel."""
        return self.connection.control

    @property
    def failing(self) -> bool:
        """Whether this rank is handling an exception, perhaps alone, so that no collective may be called."""
        module = self.lightning_module
        return module is not None and module.trainer.interrupted and not self.preemption.stopping

    # Start and end

    @property
    @override
    def root_device(self) -> torch.device:
        return self.process.root_device()

    @override
    def on_launcher_configured(self) -> None:
        self._each_part(Part.configure_launcher)

    @override
    def setup_environment(self) -> None:
        self.set_world_ranks()
        self._each_part(Part.before_process_group)
        self.set_group_timeout(self.supervision.group_timeout())
        self.connection.connect(super().setup_environment)
        self._each_part(Part.after_process_group)

    @override
    def setup(self, trainer: Trainer) -> None:
        self._each_part(Part.before_setup)
        super().setup(trainer)
        self._each_part(Part.after_setup)

    @override
    def configure_ddp(self) -> None:
        self.gradients.prepare_model()

    @override
    def on_exception(self, exception: BaseException) -> None:
        self._each_part(Part.on_exception, exception)

    @override
    def teardown(self) -> None:
        with ExitStack() as steps:  # in reverse, and each even if another fails
            steps.callback(super().teardown)
            steps.callback(self.patches.undo)
            for part in self._parts:
                steps.callback(part.teardown)

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        """Importing the package registers our names; the inherited method would claim ``"ddp"``."""

    # The loops

    @override
    def process_dataloader(self, dataloader: object) -> object:
        for part in self._parts:
            dataloader = part.process_dataloader(dataloader)
        return dataloader

    @override
    def on_train_start(self) -> None:
        self._each_part(Part.on_train_start)

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._each_part(Part.on_train_batch_start, batch, batch_idx)

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self.gradients.after_training_step(super().training_step(*args, **kwargs))

    @override
    def block_backward_sync(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return self.gradients.accumulate()

    @override
    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        step = super().optimizer_step
        return self.gradients.optimizer_step(optimizer, closure, lambda whole: step(optimizer, whole, model, **kwargs))

    @override
    def on_train_end(self) -> None:
        self._each_part(Part.on_train_end)

    @override
    def on_validation_start(self) -> None:
        self._each_part(Part.on_evaluation_start)

    @override
    def on_validation_end(self) -> None:
        self._each_part(Part.on_evaluation_end)

    on_test_start = on_predict_start = on_validation_start
    on_test_end = on_predict_end = on_validation_end

    # Checkpoints

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self.gradients.module_state()

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        optimizer = optimizer.optimizer if isinstance(optimizer, LightningOptimizer) else optimizer
        if self.gradients.is_sharded(optimizer):
            return self.gradients.gather_optimizer_state(optimizer)
        return super().optimizer_state(optimizer)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        self.gradients.load_optimizers(checkpoint)
        self.move_optimizers_to_device()

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        checkpoint[STATE_KEY] = {}
        self._each_part(Part.on_save_checkpoint, checkpoint)
        self.files.save(checkpoint, filepath, storage_options)

    @override
    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        checkpoint = self.files.load(checkpoint_path, weights_only)
        self._each_part(Part.on_load_checkpoint, checkpoint)
        return checkpoint

    @override
    def remove_checkpoint(self, filepath: Any) -> None:
        self.files.remove(filepath)

    # Collectives

    @override
    @torch.compiler.disable
    def barrier(self, name: str | None = None) -> None:
        if torch.distributed.is_initialized() and not self.failing:
            self.control.vote(f"barrier({name})" if name else "barrier")

    @override
    @torch.compiler.disable
    def broadcast(self, obj: T, src: int = 0) -> T:
        if not torch.distributed.is_initialized() or self.failing:
            return obj
        return self.control.broadcast(f"strategy.broadcast(src={src})", obj, src)

    @override
    @torch.compiler.disable
    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if not torch.distributed.is_initialized() or self.failing:
            return decision
        some_yes, some_no = self.control.vote("reduce_boolean_decision", [bool(decision), not decision])
        return not some_no if all else bool(some_yes)

    @override
    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return self.metrics.reduce(tensor, group, reduce_op)

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        return self.metrics.all_gather(tensor, group, sync_grads)
