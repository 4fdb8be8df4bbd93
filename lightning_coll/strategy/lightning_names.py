"""The private names of Lightning that we read, write or call, under names of our own.

``logger_step(trainer)`` reads an attribute, and ``logger_step.set(trainer, 3)`` writes it.
"""

import inspect
import sys
from collections.abc import Callable
from operator import attrgetter
from types import ModuleType
from typing import Any, Generic, TypeVar

from torch import Tensor

from lightning_coll.process.call_site import outwards
from lightning_coll.strategy.lightning_versions import importing_from_lightning

with importing_from_lightning():
    from lightning.fabric.strategies.launchers import subprocess_script
    from lightning.fabric.utilities import data as fabric_data
    from lightning.fabric.utilities.optimizer import _optimizers_to_device
    from lightning.pytorch import LightningModule, Trainer, loops
    from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging, Timer
    from lightning.pytorch.core import saving
    from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
    from lightning.pytorch.loops import fetchers
    from lightning.pytorch.overrides import distributed
    from lightning.pytorch.strategies import Strategy, launchers
    from lightning.pytorch.trainer import call
    from lightning.pytorch.trainer.connectors import accelerator_connector, data_connector
    from lightning.pytorch.trainer.connectors.logger_connector import result
    from lightning.pytorch.tuner import lr_finder
    from lightning.pytorch.utilities import combined_loader as combined
    from lightning.pytorch.utilities import data, exceptions

T = TypeVar("T")

Owner = str | type | ModuleType
"""What has a name: a class, a module, or the object at this path from the Trainer."""
USED: list[tuple[Owner, str]] = []
"""For the check at start-up."""


class Attribute(Generic[T]):
    def __init__(self, path: str, *owners: Owner) -> None:
        """With no ``owners``, the path starts at the Trainer."""
        USED.extend((owner, path) for owner in owners or [""])
        owner, _, self.name = path.rpartition(".")
        self._get, self._owner = attrgetter(path), attrgetter(owner) if owner else lambda root: root

    def __call__(self, root: Any) -> T:
        return self._get(root)

    def set(self, root: Any, value: T) -> None:
        setattr(self._owner(root), self.name, value)


def _method(path: str, *owners: Owner) -> Callable[..., Any]:
    find = Attribute[Any](path, *owners)
    return lambda root, /, *args, **kwargs: find(root)(*args, **kwargs)


# Classes and functions
with importing_from_lightning():
    ChildObserver = subprocess_script._ChildProcessObserver
    ForkLauncher = launchers._MultiProcessingLauncher
    ScriptLauncher = launchers._SubprocessScriptLauncher
    IteratorFetcher = fetchers._DataLoaderIterDataFetcher
    IndexRecorder = distributed._IndexBatchSamplerWrapper
    """Wraps a batch sampler so that a ``BasePredictionWriter`` learns the indices of each batch."""
    LearningRateRecorder = lr_finder._LRCallback
    Results, Result, Metadata, Sync = result._ResultCollection, result._ResultMetric, result._Metadata, result._Sync
    TunerExit = exceptions._TunerExitException
    batch_sizes = data._extract_batch_size
    count_batches = data_connector._parse_num_batches
    interrupt = call._interrupt
    optimizers_to_device = _optimizers_to_device
    set_sampler_epoch = fabric_data._set_sampler_epoch
    set_restarting = loops._Loop.restarting.fset  # type: ignore[attr-defined]
    """Without the fit loop's guess at where the checkpoint was taken."""
    register_comm_hook = distributed._register_ddp_comm_hook
    _LoaderIterator, _SequentialIterator = combined._ModeIterator, combined._Sequential
    _prepare_dataloader = data_connector._DataConnector._prepare_dataloader
    _connector_init = accelerator_connector._AcceleratorConnector.__init__
    _RUNS = Trainer._fit_impl, Trainer._validate_impl, Trainer._test_impl, Trainer._predict_impl

# Of the Trainer
active_loop = Attribute[Any]("_active_loop")
callback_metrics = Attribute[dict[str, Tensor]]("_logger_connector._callback_metrics")
logged_metrics = Attribute[dict[str, Any]]("_logger_connector._logged_metrics")
"""Both as they stand. The public ones are brought up to date first, which may take a collective."""
first_loop_iter = Attribute[bool | None]("_logger_connector._first_loop_iter")
"""None outside a loader's batches."""
logger_connector = Attribute[Any]("_logger_connector")
may_shard = Attribute[bool]("_accelerator_connector.use_distributed_sampler")
picked_environment = Attribute[Any]("_accelerator_connector.cluster_environment")
environment = Attribute[Any]("strategy.cluster_environment")
received_sigterm = Attribute[bool]("_signal_connector.received_sigterm")
"""The loops raise when they see it."""
requeue_path = _method("_checkpoint_connector.hpc_save_path")
tear_down = _method("_teardown")
validation_period = attrgetter("_val_check_time_interval")

# Of the fit loop, from the Trainer
at_last_batch = _method("fit_loop.epoch_loop._num_ready_batches_reached")
batches_begun = Attribute[int]("fit_loop.epoch_loop.batch_progress.current.ready")
"""This rank's batches in the epoch so far, the one in training included."""
data_epoch = Attribute[int]("fit_loop.epoch_progress.current.processed")
"""The epoch that Lightning gives to samplers."""
given_training_data = Attribute[Any]("fit_loop._data_source.instance")
is_accumulating = _method("fit_loop.epoch_loop._should_accumulate")
last_reload_epoch = Attribute[float]("fit_loop._last_train_dl_reload_epoch")
loaded_from_state = Attribute[bool]("fit_loop._loaded_from_state_dict")
logger_step = Attribute[int]("fit_loop.epoch_loop._batches_that_stepped")
may_stop_early = Attribute[bool]("fit_loop._can_stop_early")
"""Whether ``min_epochs`` and ``min_steps`` are met."""
must_reload = Attribute[bool]("fit_loop._should_reload_train_dl")
reload_period = Attribute[int]("reload_dataloaders_every_n_epochs")
restarting = Attribute[bool]("fit_loop._restarting")
"""Of the fit loop alone. Setting the public one reaches the loops within it too."""
restart_stage = Attribute[Any]("fit_loop._restart_stage")
skip_backward = Attribute[bool]("fit_loop._skip_backward")
validation_is_due = _method("fit_loop.epoch_loop._should_check_val_fx")

_EVALUATIONS = "fit_loop.epoch_loop.val_loop", "validate_loop", "test_loop"
_LOOPS = "fit_loop", *_EVALUATIONS, "predict_loop"

# Of any loop, and `results` of the Trainer too
combined_loader = Attribute[Any]("_combined_loader", *_LOOPS)
fetcher = Attribute[Any]("_data_fetcher", *_LOOPS)
fetched_loader = Attribute[int]("_data_fetcher._dataloader_idx", IteratorFetcher)
"""Where the latest batch of a ``dataloader_iter`` came from."""
results = Attribute[Any]("_results", "", "fit_loop.epoch_loop", *_EVALUATIONS)

# Of an evaluation or prediction loop
has_run = Attribute[bool]("_has_run", *_EVALUATIONS)
logged_outputs = Attribute[list[Any]]("_logged_outputs", *_EVALUATIONS)
max_batches = Attribute[list[float]]("_max_batches", *_EVALUATIONS)
"""The prediction loop's is public."""
seen_batches = Attribute[dict[int, int]]("_seen_batches_per_dataloader", *_EVALUATIONS)
stage = Attribute[Any]("_stage", *_EVALUATIONS)
store_loader_outputs = _method("_store_dataloader_outputs", *_EVALUATIONS)

# Of a CombinedLoader, its iterator, and an IndexRecorder
loader_mode = Attribute[Any]("_mode", combined.CombinedLoader)
loader_spec = Attribute[Any]("_spec", combined.CombinedLoader)
loader_iterator = Attribute[Any]("_iterator", combined.CombinedLoader)
iterator_batches = Attribute[int]("_idx", _LoaderIterator)
iterator_loader = Attribute[int]("_iterator_idx", _SequentialIterator)
recorded_sampler = Attribute[Any]("_batch_sampler", IndexRecorder)

# Of logged values
epoch_value = Attribute[Any]("_computed", Result)
forked_name = _method("_forked_name", Results)
step_value = Attribute[Any]("_forward_cache", Result)

# Of the module, callbacks, loggers and launchers
averaged_model = Attribute[Any]("_average_model", StochasticWeightAveraging)
current_hook = Attribute[str | None]("_current_fx_name", LightningModule)
every_n_train_steps = Attribute[int]("_every_n_train_steps", ModelCheckpoint)
hyperparameters = Attribute[Any]("_hparams", LightningModule)
last_saved_path = Attribute[str]("_last_checkpoint_saved", ModelCheckpoint)
last_saved_step = Attribute[int]("_last_global_step_saved", ModelCheckpoint)
launcher = Attribute[Any]("_launcher", Strategy)
logger_experiment = Attribute[Any]("_experiment", CSVLogger, TensorBoardLogger)
logger_version = Attribute[Any]("_version", CSVLogger, TensorBoardLogger)
time_limit = Attribute[float | None]("_duration", Timer)
start_children = Attribute[Callable[..., None]]("_call_children_scripts", ScriptLauncher)
terminate_all = Attribute[Callable[..., None]]("_terminate_all", ChildObserver)
load_state = Attribute[Callable[..., Any]]("_load_state", saving)


def epoch_is_whole(trainer: Trainer) -> bool:
    """Whether the epoch's batches ran out, as against ``max_steps`` or ``should_stop`` ending it."""
    return at_last_batch(trainer) or getattr(fetcher(trainer.fit_loop), "done", False)


def add_stock_sampler(trainer: Trainer, loader: object, shuffle: bool, mode: Any) -> object:
    """As under ``ddp``, and with no event."""
    return _prepare_dataloader(trainer._data_connector, loader, shuffle, mode)


# Arguments that the Trainer acts on but does not keep


def determinism_arguments() -> tuple[Any, Any]:
    """``deterministic`` and ``benchmark`` of the Trainer that is being built further up this stack.

    torch's flags cannot stand in for them: there, ``deterministic=False`` looks just like the default.
    """
    for frame, _ in outwards(sys._getframe(1)):
        if frame.f_code is _connector_init.__code__:
            return frame.f_locals["deterministic"], frame.f_locals["benchmark"]
    return None, None


def given_ckpt_path() -> Any:
    """``ckpt_path`` as given to the Trainer's method further up this stack. Only the launcher's frame still has it."""
    methods = {method.__code__: method for method in _RUNS}
    for frame, _ in outwards(sys._getframe(1)):
        if frame.f_code in methods and frame.f_back is not None:
            launch = frame.f_back.f_locals
            call = inspect.signature(methods[frame.f_code]).bind_partial(None, *launch.get("args", ()))
            return call.arguments.get("ckpt_path")
    return None


def saving_trainer() -> tuple[Trainer | None, bool]:
    """The Trainer whose ``save_checkpoint`` is further up this stack, and whether an exception hook has called it."""
    frames = {frame.f_code: frame for frame, _ in outwards(sys._getframe(1))}
    saving = frames.get(Trainer.save_checkpoint.__code__)
    return saving and saving.f_locals["self"], interrupt.__code__ in frames
