"""The strategy's options: read as people type them, and checked before any rank starts."""

from dataclasses import dataclass, field, fields
from typing import Any

from lightning_coll.errors import ConfigError
from lightning_coll.strategy.readers import (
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


def _option(default: Any, read: Reader, only: tuple[str, ...] = ()) -> Any:
    """A field, how to read it, and the ``grad_sync`` modes in which it has an effect (default: all)."""
    return field(default=default, metadata={"read": read, "only": only})


@dataclass(kw_only=True)
class Options:
    """Plain, comparable values. ``CollStrategy`` documents each."""

    grad_sync: str = _option("all_reduce", one_of("all_reduce", "reduce_scatter", "local_sgd", "torch_ddp"))
    shard_gradients: bool = _option(True, flag, ("reduce_scatter",))
    bucket_mb: float = _option(25.0, positive)
    compression: str | None = _option(None, one_of(None, "bf16", "fp16", "powersgd"), ("all_reduce", "reduce_scatter"))
    powersgd_rank: int = _option(4, count, ("all_reduce",))
    overlap_param_gather: bool = _option(False, flag, ("reduce_scatter",))
    elementwise_optimizers: list[str] | None = _option(None, optional(list_of(_class_name)))
    sync_every: int = _option(16, count, ("local_sgd",))
    outer_lr: float = _option(1.0, positive, ("local_sgd",))
    outer_momentum: float = _option(0.0, number(float, 0, 1), ("local_sgd",))
    sites: list[str] | None = _option(None, optional(list_of(str)), ("local_sgd",))
    deterministic: bool | str | None = _option(None, one_of(None, False, "warn", True, "invariant"))
    seed: int | None = _option(None, optional(number(int, 0, 2**32)))
    micro_batches_per_step: int | None = _option(None, optional(count))
    pin_cpus: bool | str | list[list[int]] = _option("auto", _cpu_lists)
    num_threads: int | None = _option(None, optional(count))
    groups: dict[str, list[int]] | None = _option(None, optional(mapping_of(list_of(index))))
    exact_eval: bool = _option(True, flag)
    hang_timeout_s: float | None = _option(1800.0, optional(positive))
    timeout: float | None = _option(None, optional(positive))
    start_method: str = _option("popen", one_of("popen", "spawn", "fork", "forkserver"))
    find_unused_parameters: bool = _option(True, flag, ("torch_ddp",))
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
        self._check_combinations()

    @property
    def invariant(self) -> bool:
        return self.deterministic == "invariant"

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
        for name, ranks in (self.groups or {}).items():
            if not ranks or len(set(ranks)) != len(ranks):
                raise ConfigError(f"groups[{name!r}]={ranks}: list at least one rank, and each rank once.")
        if self.invariant:
            self._check_invariance()

    def _check_invariance(self) -> None:
        if self.micro_batches_per_step is None:
            raise ConfigError(
                "deterministic='invariant' needs micro_batches_per_step, the number of batches in one optimizer step "
                "over all ranks. Pick one that every world size you will use divides, such as 8 or 12."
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
