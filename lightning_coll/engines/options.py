"""The strategy's options: read as people type them, and checked before any rank starts."""

import difflib
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from datetime import timedelta
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from lightning_coll.engines.parallel.compression import COMPRESSIONS
from lightning_coll.engines.parallel.options import ParallelOptions
from lightning_coll.errors import ConfigError
from lightning_coll.process.readers import (
    Expected,
    Reader,
    count,
    flag,
    index,
    list_of,
    mapping_of,
    number,
    one_of,
    optional,
    positive,
)

_PER_HOST = ("pin_cpus", "num_threads", "start_method")
_WRAPPER_KEYWORDS = (
    "bucket_cap_mb",
    "broadcast_buffers",
    "find_unused_parameters",
    "gradient_as_bucket_view",
    "static_graph",
)


def _cpu_lists(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return "auto" if one_of("auto", True, False, None)(value) else False
    return list_of(list_of(index))(value)


def _class_name(value: Any) -> str:
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    if not isinstance(value, str):
        raise Expected("a list of optimizer classes or of their names.")
    return value


def _key(value: Any) -> str:
    if not isinstance(value, str) or value in ("", "loss"):
        raise Expected("the key under which training_step returns the batch's weight, such as 'tokens'.")
    return value


def _option(default: Any, read: Reader, only: tuple[str, ...] = ()) -> Any:
    """A field, how to read it, and the ``grad_sync`` modes in which it has an effect (default: all)."""
    return field(default=default, metadata={"read": read, "only": only})


@dataclass(kw_only=True)
class Options:
    """Plain, comparable values. ``CollStrategy`` documents each."""

    grad_sync: str = _option("all_reduce", one_of("all_reduce", "reduce_scatter", "local_sgd", "torch_ddp"))
    shard_gradients: bool = _option(True, flag, ("reduce_scatter",))
    bucket_mb: float | None = _option(None, optional(positive))
    compression: str | None = _option(None, one_of(None, *COMPRESSIONS), ("all_reduce", "reduce_scatter"))
    powersgd_rank: int = _option(4, count, ("all_reduce",))
    overlap_param_gather: bool = _option(False, flag, ("reduce_scatter",))
    elementwise_optimizers: list[str] | None = _option(None, optional(list_of(_class_name)))
    whole_tensor_optimizers: list[str] | None = _option(None, optional(list_of(_class_name)))
    master_weights: bool = _option(False, flag, ("all_reduce", "reduce_scatter"))
    sync_every: int = _option(16, count, ("local_sgd",))
    outer_lr: float = _option(1.0, positive, ("local_sgd",))
    outer_momentum: float = _option(0.0, number(float, 0, 1), ("local_sgd",))
    outer_delay: int = _option(0, index, ("local_sgd",))
    sites: list[str] | None = _option(None, optional(list_of(str)), ("local_sgd",))
    deterministic: bool | str | None = _option(None, one_of(None, False, "warn", True, "invariant"))
    seed: int | None = _option(None, optional(number(int, 0, 2**32)))
    random_streams: str = _option("per_rank", one_of("per_rank", "shared"))
    micro_batches_per_step: int | None = _option(None, optional(count))
    loss_weight_key: str | None = _option(None, optional(_key))
    uneven_data: str = _option("use_all", one_of("use_all", "stop"))
    pin_cpus: bool | str | list[list[int]] = _option("auto", _cpu_lists)
    num_threads: int | None = _option(None, optional(count))
    groups: dict[str, list[int]] | None = _option(None, optional(mapping_of(list_of(index))))
    exact_eval: bool = _option(True, flag)
    hang_timeout_s: float | None = _option(1800.0, optional(positive))
    timeout: float | None = _option(None, optional(positive))
    start_method: str = _option("popen", one_of("popen", "spawn", "fork", "forkserver"))
    bucket_cap_mb: float | None = _option(None, optional(positive))
    broadcast_buffers: bool = _option(True, flag)
    find_unused_parameters: bool = _option(True, flag)
    gradient_as_bucket_view: bool = _option(False, flag)
    static_graph: bool = _option(False, flag)
    model_averaging_period: int | None = _option(None, optional(count), ("torch_ddp",))
    ddp_kwargs: dict[str, Any] | None = _option(None, optional(mapping_of(lambda item: item)), ("torch_ddp",))

    def __post_init__(self) -> None:
        for option in fields(self):
            given = getattr(self, option.name)
            try:
                value = option.metadata["read"](given)
            except Expected as expected:
                raise ConfigError(f"CollStrategy({option.name}={given!r}): expected {expected}") from None
            setattr(self, option.name, value)
            modes = option.metadata["only"]
            if modes and self.grad_sync not in modes and value != option.default:
                raise ConfigError(
                    f"CollStrategy({option.name}={given!r}) has no effect with grad_sync={self.grad_sync!r}. "
                    f"Remove it, or use grad_sync={' or '.join(map(repr, modes))}."
                )
        self._take_wrapper_keywords()
        self._check_combinations()

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], others: Mapping[str, Any]) -> "Options":
        """Pick the fields out of a strategy's ``arguments``. ``others`` are the keywords that it does not name."""
        options = cls(**{option.name: arguments[option.name] for option in fields(cls) if option.name in arguments})
        known = [name for name in inspect.signature(DistributedDataParallel).parameters if name != "module"]
        for name, value in others.items():
            if name not in known:
                close = difflib.get_close_matches(name, [*arguments, *known], 1)
                raise ConfigError(
                    f"CollStrategy has no option {name!r}." + "".join(f" Did you mean {c!r}?" for c in close)
                )
            if options.grad_sync != "torch_ddp":
                raise ConfigError(
                    f"CollStrategy({name}=...) is for torch's wrapper, which grad_sync={options.grad_sync!r} does not "
                    "use. Remove it, or use grad_sync='torch_ddp'."
                )
            if name in (options.ddp_kwargs or {}):
                raise ConfigError(f"{name} is given both as a keyword and in ddp_kwargs. Remove one.")
            options.ddp_kwargs = {**(options.ddp_kwargs or {}), name: value}
        return options

    def for_core(self) -> ParallelOptions:
        return ParallelOptions(**{option.name: getattr(self, option.name) for option in fields(ParallelOptions)})

    def common_settings(self) -> dict[str, object]:
        """Those that must be the same on all ranks."""
        # Sums depend on the number of threads, so invariance needs one count everywhere.
        free = [name for name in _PER_HOST if not (name == "num_threads" and self.invariant)]
        settings = {name: value for name, value in vars(self).items() if name not in free}
        settings["ddp_kwargs"] = {k: v for k, v in (self.ddp_kwargs or {}).items() if "device" not in k}
        return settings

    def _take_wrapper_keywords(self) -> None:
        """Leave each setting in one place, however it was spelled."""
        for name in _WRAPPER_KEYWORDS:
            self._take(name, f"ddp_kwargs[{name!r}]", (self.ddp_kwargs or {}).pop(name, None))
        self._take("bucket_mb", "bucket_cap_mb", self.bucket_cap_mb)

    def _take(self, name: str, spelling: str, given: Any) -> None:
        if given is None:
            return
        option = next(option for option in fields(self) if option.name == name)
        try:
            value = option.metadata["read"](given)
        except Expected as expected:
            raise ConfigError(f"CollStrategy({spelling}={given!r}): expected {expected}") from None
        if getattr(self, name) not in (option.default, value):
            raise ConfigError(
                f"{name}={getattr(self, name)!r} and {spelling}={given!r} set the same thing. Remove one."
            )
        setattr(self, name, value)

    @property
    def invariant(self) -> bool:
        return self.deterministic == "invariant"

    @property
    def group_timeout(self) -> timedelta:
        """The backend's limit while no watchdog runs: as ranks connect, and between runs."""
        return timedelta(seconds=self.timeout or max(self.hang_timeout_s or 0, 1800))

    def hang_limit_s(self, group_timeout: timedelta) -> float | None:
        """Under ddp, a group's timeout is how long a rank may work alone, so the default is never shorter."""
        if self.hang_timeout_s and self.hang_timeout_s == Options.hang_timeout_s:
            return max(self.hang_timeout_s, group_timeout.total_seconds())
        return self.hang_timeout_s

    def check_ddp_hook(self, hook: object, state: object, wrapper: object) -> None:
        """These are objects, so they are not fields."""
        if hook is None and (state is not None or wrapper is not None):
            raise ConfigError(
                "ddp_comm_state and ddp_comm_wrapper have no effect without ddp_comm_hook. Pass that too."
            )
        if hook is not None and self.grad_sync != "torch_ddp":
            raise ConfigError(
                f"ddp_comm_hook needs torch's wrapper, not grad_sync={self.grad_sync!r}. Use grad_sync='torch_ddp', "
                "or compression='bf16', 'fp16' or 'powersgd' in place of the hook."
            )

    def _check_combinations(self) -> None:
        if self.compression == "powersgd" and self.grad_sync != "all_reduce":
            raise ConfigError("compression='powersgd' needs grad_sync='all_reduce'. Here, use 'bf16' or 'fp16'.")
        if self.powersgd_rank != Options.powersgd_rank and self.compression != "powersgd":
            raise ConfigError("powersgd_rank has no effect without compression='powersgd'. Set that, or remove it.")
        if self.outer_delay > self.sync_every:
            raise ConfigError(
                f"outer_delay={self.outer_delay} exceeds sync_every={self.sync_every}, but an average must be applied "
                "before the next one leaves. Lower outer_delay, or raise sync_every."
            )
        for name, ranks in (self.groups or {}).items():
            if not ranks or len(set(ranks)) != len(ranks):
                raise ConfigError(f"groups[{name!r}]={ranks}: list at least one rank, and each rank once.")
        if self.invariant:
            self._check_invariance()

    def _check_invariance(self) -> None:
        if self.micro_batches_per_step is None:
            raise ConfigError(
                "deterministic='invariant' needs micro_batches_per_step, the number of batches in one optimizer step "
                "over all ranks. Pick a multiple of your usual world size; any smaller one works too."
            )
        if self.compression is not None or self.grad_sync not in ("all_reduce", "reduce_scatter"):
            cause = f"compression={self.compression!r}" if self.compression else f"grad_sync={self.grad_sync!r}"
            raise ConfigError(
                f"deterministic='invariant' cannot hold with {cause}, whose result depends on the world size. "
                "Use 'all_reduce' or 'reduce_scatter' with no compression, or use deterministic=True."
            )
        if not self.shard_gradients:
            raise ConfigError(
                "deterministic='invariant' exchanges gradients after every micro-batch, so it cannot keep them local "
                "as shard_gradients=False asks. Remove shard_gradients, or use deterministic=True."
            )
