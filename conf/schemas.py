"""Typed schemas of the strategy, the callbacks and the Trainer. Tests keep each equal to its constructor.

They import neither torch nor Lightning, so composing a config takes no time. Ranges and combinations are the
constructors' to check.
"""

from dataclasses import dataclass, field
from typing import Any

from hydra.core.config_store import ConfigStore

# OmegaConf's own ``int`` refuses 1e3, and its optional numbers refuse ``off``. These pass them on to be read.
Number = int | float | str
OptionalNumber = int | float | str | bool | None

# The group ``lightning_package`` may choose others.
_COLL = "${oc.select:lightning_package.coll,lightning_coll}"
_LIGHTNING = "${oc.select:lightning_package.lightning,lightning.pytorch}"


@dataclass
class Built:
    """Hands the constructor plain lists and dicts."""

    _convert_: str = "all"


@dataclass
class StrategyConf(Built):
    _target_: str = f"{_COLL}.CollStrategy"
    grad_sync: str = "all_reduce"
    shard_gradients: bool = True
    bucket_mb: float | None = None
    compression: str | None = None
    powersgd_rank: Number = 4
    overlap_param_gather: bool = False
    elementwise_optimizers: list[str] | None = None
    whole_tensor_optimizers: list[str] | None = None
    master_weights: bool = False
    sync_every: Number = 16
    outer_lr: float = 1.0
    outer_momentum: float = 0.0
    outer_delay: Number = 0
    sites: list[str] | None = None
    deterministic: str | bool | int | None = None
    seed: OptionalNumber = None
    random_streams: str = "per_rank"
    micro_batches_per_step: OptionalNumber = None
    loss_weight_key: str | None = None
    uneven_data: str = "use_all"
    pin_cpus: Any = "auto"
    num_threads: OptionalNumber = None
    groups: Any = None  # a mapping, like ddp_kwargs: OmegaConf cannot merge into a typed one that is None
    exact_eval: bool = True
    hang_timeout_s: OptionalNumber = 1800.0
    timeout: Any = None  # seconds, or a mapping with _target_: datetime.timedelta
    start_method: str = "popen"
    bucket_cap_mb: OptionalNumber = None
    broadcast_buffers: bool = True
    find_unused_parameters: bool = True
    gradient_as_bucket_view: bool = False
    static_graph: bool = False
    model_averaging_period: OptionalNumber = None
    ddp_kwargs: Any = None
    process_group_backend: str | None = None
    # Objects: give each as a mapping with a _target_.
    ddp_comm_state: Any = None
    ddp_comm_hook: Any = None
    ddp_comm_wrapper: Any = None
    accelerator: Any = None
    parallel_devices: Any = None
    cluster_environment: Any = None
    checkpoint_io: Any = None
    precision_plugin: Any = None


@dataclass
class RankLoggingConf(Built):
    _target_: str = f"{_COLL}.callbacks.RankLogging"
    level: str | int = "INFO"
    console_ranks: Any = field(default_factory=lambda: [0])
    format: str = "text"
    dirpath: str | None = None


@dataclass
class CheckpointConf(Built):
    _target_: str = f"{_COLL}.callbacks.RankZeroCheckpoint"
    background: bool = True
    rescue_timeout_s: OptionalNumber = 300.0
    dirpath: str | None = None
    filename: str | None = None
    monitor: str | None = None
    verbose: bool = False
    save_last: str | bool | int | None = None
    save_top_k: Number = 1
    save_on_exception: bool = False
    save_weights_only: bool = False
    mode: str = "min"
    auto_insert_metric_name: bool = True
    every_n_train_steps: OptionalNumber = None
    train_time_interval: Any = None
    every_n_epochs: OptionalNumber = None
    save_on_train_epoch_end: bool | None = None
    enable_version_counter: bool = True


@dataclass
class ReplicaCheckConf(Built):
    _target_: str = f"{_COLL}.callbacks.ReplicaCheck"
    every_n_steps: Number = 100


@dataclass
class NonFiniteGuardConf(Built):
    _target_: str = f"{_COLL}.callbacks.NonFiniteGuard"
    action: str = "stop"
    max_skips: Number = 10


@dataclass
class CommStatsConf(Built):
    _target_: str = f"{_COLL}.callbacks.CommStats"
    every_n_steps: OptionalNumber = None
    straggler_threshold: float = 0.2
    timeline: bool = False
    timeline_steps: Number = 100


@dataclass
class ShardedEMAConf(Built):
    _target_: str = f"{_COLL}.callbacks.ShardedEMA"
    device: Any = None
    use_buffers: bool = True
    decay: float = 0.999
    update_every_n_steps: Number = 1
    update_starting_at_step: OptionalNumber = None
    update_starting_at_epoch: OptionalNumber = None


@dataclass
class TrainerConf(Built):
    """Without ``strategy`` and ``callbacks``, which are groups of their own."""

    _target_: str = f"{_LIGHTNING}.Trainer"
    accelerator: Any = "auto"
    devices: Any = "auto"
    num_nodes: Number = 1
    precision: str | int | None = None
    logger: Any = None
    fast_dev_run: OptionalNumber = False
    max_epochs: OptionalNumber = None
    min_epochs: OptionalNumber = None
    max_steps: Number = -1
    min_steps: OptionalNumber = None
    max_time: Any = None
    limit_train_batches: OptionalNumber = None
    limit_val_batches: OptionalNumber = None
    limit_test_batches: OptionalNumber = None
    limit_predict_batches: OptionalNumber = None
    overfit_batches: Number = 0.0
    val_check_interval: Any = None
    check_val_every_n_epoch: OptionalNumber = 1
    num_sanity_val_steps: OptionalNumber = None
    log_every_n_steps: OptionalNumber = None
    enable_checkpointing: bool | None = None
    enable_progress_bar: bool | None = None
    enable_model_summary: bool | None = None
    accumulate_grad_batches: Number = 1
    gradient_clip_val: OptionalNumber = None
    gradient_clip_algorithm: str | None = None
    deterministic: str | bool | int | None = None
    benchmark: bool | None = None
    inference_mode: bool = True
    use_distributed_sampler: bool = True
    profiler: Any = None
    detect_anomaly: bool = False
    barebones: bool = False
    plugins: Any = None
    sync_batchnorm: bool = False
    reload_dataloaders_every_n_epochs: Number = 0
    default_root_dir: str | None = None
    enable_autolog_hparams: bool = True
    model_registry: str | None = None


SCHEMAS = {
    "coll_strategy": StrategyConf,
    "coll_rank_logging": RankLoggingConf,
    "coll_checkpoint": CheckpointConf,
    "coll_replica_check": ReplicaCheckConf,
    "coll_non_finite_guard": NonFiniteGuardConf,
    "coll_comm_stats": CommStatsConf,
    "coll_sharded_ema": ShardedEMAConf,
    "coll_trainer": TrainerConf,
}


def register_schemas() -> None:
    """Store each outside any group, so that none is offered as a choice."""
    for name, schema in SCHEMAS.items():
        ConfigStore.instance().store(name, schema, provider="lightning_coll")
