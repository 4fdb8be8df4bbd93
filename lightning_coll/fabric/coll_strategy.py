"""The strategy for Fabric."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from datetime import timedelta
from functools import partial, wraps
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.fabric.accelerators import Accelerator
from lightning.fabric.plugins import CheckpointIO, ClusterEnvironment, Precision
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_coll.comm.groups import groups
from lightning_coll.engines.metrics import tensors
from lightning_coll.engines.options import Options
from lightning_coll.engines.parallel.free_loop import FreeLoop, Progress, Replica
from lightning_coll.engines.parallel.masters import check_precision, masters_of
from lightning_coll.engines.parallel.replicas import check_same_shapes
from lightning_coll.engines.process.cpus import Cpus
from lightning_coll.engines.process.determinism import DeterministicMode
from lightning_coll.engines.watchdog import long_work
from lightning_coll.engines.watchdog.open_run import OpenRun, end_open_runs
from lightning_coll.engines.watchdog.sampler import Position
from lightning_coll.engines.watchdog.settings import optimizer_settings, require_same
from lightning_coll.errors import ConfigError
from lightning_coll.fabric import checkpoints
from lightning_coll.fabric.common.connection import Connection, export_own_layout
from lightning_coll.fabric.lightning_names import DDPBase, before_launcher_kills
from lightning_coll.process import devices
from lightning_coll.process.run_folder import hydra_folder

T = TypeVar("T")

_LOCAL_SGD = "Ranks train apart, and Fabric does not say when evaluation begins or training ends. Use 'all_reduce'"
_NEED_THE_TRAINER = {
    **dict.fromkeys(
        ("sync_every", "outer_lr", "outer_momentum", "outer_delay", "sites"), "It belongs to local_sgd. Remove it"
    ),
    **dict.fromkeys(("seed", "random_streams"), "Your loop owns the data order. Use fabric.seed_everything"),
    "micro_batches_per_step": "Your loop says when to step. Accumulate under fabric.no_backward_sync",
    "exact_eval": "Your loop owns the evaluation. Remove it",
    "loss_weight_key": "Your loop calls backward. Divide the summed loss by fabric.all_reduce(tokens) there",
    "uneven_data": "Your loop owns the data. Remove it",
    **dict.fromkeys(
        ("ddp_comm_hook", "ddp_comm_state", "ddp_comm_wrapper", "model_averaging_period"),
        "Fabric's DDPStrategy has no such keyword. Use compression=",
    ),
    "precision_plugin": "Fabric calls it precision. Use that name",
}


class CollStrategy(DDPBase):
    """Replaces Fabric's ``strategy="ddp"``, with the loop unchanged.

    The options are those of :class:`lightning_coll.CollStrategy`, and the remaining arguments those of
    :class:`~lightning.fabric.strategies.DDPStrategy`.
    """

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
        deterministic: bool | str | None = None,
        pin_cpus: bool | str | Sequence[Sequence[int]] = "auto",
        num_threads: int | None = None,
        groups: Mapping[str, Sequence[int]] | None = None,
        hang_timeout_s: float | None = 1800.0,
        timeout: float | timedelta | None = None,
        start_method: str = "popen",
        bucket_cap_mb: float | None = None,
        broadcast_buffers: bool = True,
        find_unused_parameters: bool = True,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        ddp_kwargs: Mapping[str, Any] | None = None,
        process_group_backend: str | None = None,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision: Precision | None = None,
        **kwargs: Any,
    ) -> None:
        options = self.options = _read_options(locals(), kwargs)
        super().__init__(
            accelerator=accelerator,
            parallel_devices=parallel_devices,
            cluster_environment=cluster_environment,
            checkpoint_io=checkpoint_io,
            precision=precision,
            process_group_backend=process_group_backend,
            timeout=options.group_timeout,
            start_method=options.start_method,
            **options.for_core().wrapper_arguments(),
        )
        self._connection = Connection(options, environment_was_given=cluster_environment is not None)
        self._determinism = DeterministicMode(options, process_group_backend)
        self._undo = ExitStack()
        self._is_running = False
        self._progress = Progress()
        self._loop: FreeLoop | None = None
        self._hydra_folder: Path | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as the one inside a copy of a model, takes no part in the run."""
        determinism = DeterministicMode(self.options, self.process_group_backend) if self._is_running else None
        idle = {"_loop": None, "_undo": ExitStack(), "_determinism": determinism or self._determinism}
        return {**vars(self), **idle, "_is_running": False}

    def long_work(self, seconds: float) -> AbstractContextManager[None]:
        """Tell the watchdog that the block may keep the other ranks waiting for up to ``seconds``."""
        return long_work.announced(seconds)

    # Start and end

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}  # Lightning's takes all hosts to be equal

    @override
    def on_launcher_configured(self) -> None:
        self._connection.choose_environment(self, DDPBase.replace_environment)
        Cpus(self.options, self._undo).check(self.num_processes)
        self._determinism.note_script_mode()
        if self.options.master_weights:
            check_precision(self.precision.precision)
            vars(self.precision)["convert_module"] = partial(_seed_and_convert, self.precision)
        self._hydra_folder = hydra_folder()  # a spawned rank is not inside Hydra
        if self.options.start_method != "popen":
            vars(self.launcher)["launch"] = partial(_launch, self.launcher)

    @override
    def setup_environment(self) -> None:
        if self._is_running and dist.is_initialized() and not groups.inherited:  # a second launch
            return
        self.set_world_ranks()
        export_own_layout(self)
        self._is_running, self._loop, cpus = True, None, Cpus(self.options, self._undo)
        self._undo.callback(self._determinism.close)
        self._determinism.before_process_group(self.root_device)
        devices.bind_for_trainer(self.root_device)
        cpus.fix_threads()
        self._connection.connect(self, self._open_world)
        self._determinism.after_process_group()
        cpus.pin(self.root_device, self.local_rank, self.num_processes)
        if self.world_size > 1:
            control = groups.world.control
            require_same(control, "settings", self.options.common_settings() | {"precision": self.precision.precision})
            folder = control.broadcast("run folder", hydra_folder() or self._hydra_folder or Path.cwd())
            run = OpenRun(self.options, folder, self._position, self._finish_weights, before_launcher_kills)
            run.start()
            self._undo.callback(run.end, None)

    def _open_world(self) -> None:
        self._connection.open_world(self)
        super().setup_environment()

    def _position(self) -> Position:
        steps = self._progress.steps
        return Position(f"step {steps}", steps + self._progress.forwards, starting=not steps)

    def _finish_weights(self) -> None:
        if self._loop is not None:
            self._loop.finish_weights()

    @override
    def teardown(self) -> None:
        """Optional: for a process that lives on, this stops the watchdog and gives back the CPUs."""
        self._is_running = False
        self._undo.close()
        super().teardown()

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        """Importing the package registers our names; the inherited method would claim ``"ddp"``."""

    # Models and optimizers

    @override
    def setup_module_and_optimizers(self, module: nn.Module, optimizers: list[Optimizer], *scheduler: Any) -> Any:
        return self._set_up([module], optimizers)[0], optimizers, *scheduler

    @override
    def setup_module(self, module: nn.Module) -> Any:
        return self._set_up([module], [])[0]

    @override
    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self._set_up([], [optimizer])
        return optimizer

    def _set_up(self, modules: list[nn.Module], optimizers: list[Optimizer]) -> Sequence[nn.Module]:
        control = groups.resolve(None).control
        require_same(control, "optimizer settings", optimizer_settings(optimizers))
        for module in modules:
            check_same_shapes(module, control, self.options.broadcast_buffers)
        if self.options.grad_sync == "torch_ddp":
            return [DDPBase.setup_module(self, module) for module in modules]
        if self._loop is None:
            scaler = getattr(self.precision, "scaler", None)
            self._loop = FreeLoop(self.options.for_core(), self.root_device, scaler, self._progress)
        replicas = [Replica(module, self._loop) for module in modules]
        self._loop.add(replicas, optimizers)
        return replicas

    # One step

    # To a strategy that seems to have a backward of its own, Fabric forbids loss.backward() and autograd.grad.
    @wraps(DDPBase.backward)
    def backward(self, tensor: Tensor, module: nn.Module | None, *args: Any, **kwargs: Any) -> None:
        run = partial(super().backward, tensor, module, *args, **kwargs)
        run() if self._loop is None else self._loop.backward(tensor, run)

    @override
    def clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        if (loop := self._averaged_into_shards(optimizer)) and float(norm_type) == 2:
            self.precision.unscale_gradients(optimizer)
            return loop.clip_shards(optimizer, max_norm, error_if_nonfinite)
        return super().clip_gradients_norm(module, optimizer, max_norm, norm_type, error_if_nonfinite)

    @override
    def clip_gradients_value(self, module: nn.Module, optimizer: Optimizer, clip_val: float) -> None:
        if (loop := self._averaged_into_shards(optimizer)) and loop.core:
            self.precision.unscale_gradients(optimizer)
            loop.core.clip_shards(optimizer, clip_val, by_value=True)
        else:
            super().clip_gradients_value(module, optimizer, clip_val)

    def _averaged_into_shards(self, optimizer: Optimizer) -> FreeLoop | None:
        """Average what is still local. Returns None if torch's functions are to work on ``param.grad``."""
        if self._loop is None or self._loop.core is None or not self._loop.knows(optimizer):
            return None
        self._loop.core.sync_gradients()
        return self._loop if self._loop.has_only_shards(optimizer) else None

    @override
    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        if self._loop is None or not self._loop.knows(optimizer):
            output = super().optimizer_step(optimizer, **kwargs)
        else:
            closure = kwargs.pop("closure", None)
            output = self._loop.step(optimizer, closure, partial(super().optimizer_step, optimizer, **kwargs))
        self._progress.steps += 1
        return output

    # Checkpoints

    @override
    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        return super().get_module_state_dict(module.module if isinstance(module, Replica) else module)

    @override
    def load_module_state_dict(self, module: nn.Module, state_dict: dict[str, Any], strict: bool = True) -> None:
        super().load_module_state_dict(module.module if isinstance(module, Replica) else module, state_dict, strict)

    @override
    def save_checkpoint(
        self, path: Any, state: dict[str, Any], storage_options: Any = None, filter: Any = None
    ) -> None:
        checkpoints.save(self, self._loop, path, state, storage_options, filter)

    @override
    def load_checkpoint(
        self, path: Any, state: Any = None, strict: bool = True, weights_only: bool | None = False
    ) -> dict[str, Any]:
        """The default is for releases whose ``fabric.load`` has no ``weights_only``, and trusts every file."""
        return checkpoints.load(self, self._loop, path, state, strict, weights_only)

    # Collectives

    @override
    @torch.compiler.disable
    def barrier(self, name: str | None = None) -> None:
        if dist.is_initialized():
            groups.resolve(None).control.all_max("barrier", shown=f"barrier({name})" if name else None)

    @override
    @torch.compiler.disable
    def broadcast(self, obj: T, src: int = 0) -> T:
        if not dist.is_initialized():
            return obj
        return groups.resolve(None).control.broadcast(f"fabric.broadcast(src={src})", obj, src)

    @override
    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return (
            tensors.reduce(tensor, group, reduce_op) if isinstance(tensor, Tensor) and dist.is_initialized() else tensor
        )

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        return tensors.all_gather(tensor, group, sync_grads) if dist.is_initialized() else tensor


def _read_options(arguments: Mapping[str, Any], others: Mapping[str, Any]) -> Options:
    def refuse(what: str, reason: str) -> None:
        raise ConfigError(f"CollStrategy({what}) needs the Trainer. {reason}.")

    for name in sorted(others.keys() & _NEED_THE_TRAINER.keys()):
        refuse(f"{name}=...", _NEED_THE_TRAINER[name])
    if str(arguments["deterministic"]).strip().lower() == "invariant":
        refuse("deterministic='invariant'", "It must choose each batch's samples and seed. Use deterministic=True")
    options = Options.from_arguments(arguments, others)
    if options.grad_sync == "local_sgd":
        refuse("grad_sync='local_sgd'", _LOCAL_SGD)
    return options


def _seed_and_convert(precision: Precision, module: nn.Module) -> nn.Module:
    masters_of(module).seed(module)
    return type(precision).convert_module(precision, module)


def _launch(launcher: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return type(launcher).launch(launcher, partial(_run_rank, function), *args, **kwargs)


def _run_rank(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """The whole life of a forked or spawned rank, whose exception the hook at the exit would not see."""
    try:
        result = function(*args, **kwargs)
    except BaseException as exception:
        end_open_runs(exception)
        raise
    end_open_runs(None)
    return result
