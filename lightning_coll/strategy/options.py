"""The strategy's options: read as people type them, and checked before any rank starts."""

import difflib
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from datetime import timedelta
from typing import Any

from lightning_coll.errors import ConfigError

_WORDS = {
    **dict.fromkeys(("true", "on", "yes"), True),
    **dict.fromkeys(("false", "off", "no"), False),
    **dict.fromkeys(("none", "null"), None),
}
Reader = Callable[[Any], Any]


class _Expected(Exception):
    """A value was refused; the message says what would have been taken."""


def _word(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    word = value.strip().lower().replace("-", "_")
    return _WORDS.get(word, word)


def _one_of(*allowed: Any) -> Reader:
    def read(value: Any) -> Any:
        word = _word(value)
        if word in ("0", "1") or (type(word) is int and word in (0, 1)):
            word = bool(int(word))
        if word is False and False not in allowed:
            word = None
        if word in allowed:
            return word
        names = [str(choice) for choice in allowed]
        hint = "".join(f" Did you mean {name!r}?" for name in difflib.get_close_matches(str(word), names, 1))
        raise _Expected(f"one of {', '.join(map(repr, allowed))}.{hint}")

    return read


def _number(kind: type, least: float, below: float = math.inf, *, exclusive: bool = False) -> Reader:
    def read(value: Any) -> Any:
        try:
            number = value.total_seconds() if isinstance(value, timedelta) else float(value)
        except (TypeError, ValueError):
            number = math.nan
        in_range = least <= number < below and not (exclusive and number == least)
        if isinstance(value, bool) or not in_range or (kind is int and not number.is_integer()):
            bounds = f"{'above' if exclusive else 'of at least'} {least}" + (f", below {below}" * (below < math.inf))
            raise _Expected(f"{'an integer' if kind is int else 'a number'} {bounds}.")
        return value if type(value) is kind else kind(number)

    return read


def _optional(read: Reader) -> Reader:
    return lambda value: None if _word(value) is None or _word(value) is False else read(value)


def _list_of(read: Reader) -> Reader:
    def read_all(value: Any) -> list[Any]:
        if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
            raise _Expected("a list.")
        return [read(item) for item in value]

    return read_all


def _mapping_of(read: Reader) -> Reader:
    def read_all(value: Any) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            raise _Expected("a mapping from names to values.")
        return {str(name): read(item) for name, item in value.items()}

    return read_all


def _cpu_lists(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return "auto" if _one_of("auto", True, False, None)(value) else False
    return _list_of(_list_of(_index))(value)


def _class_name(value: Any) -> str:
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    if not isinstance(value, str):
        raise _Expected("a list of optimizer classes or of their names.")
    return value


_flag = _one_of(True, False)
_index = _number(int, 0)
_count = _number(int, 1)
_positive = _number(float, 0, exclusive=True)


def _option(default: Any, read: Reader, only: tuple[str, ...] = ()) -> Any:
    """A field, how to read it, and the ``grad_sync`` modes in which it has an effect (default: all)."""
    return field(default=default, metadata={"read": read, "only": only})


@dataclass(kw_only=True)
class Options:
    """Plain, comparable values. ``CollStrategy`` documents each."""

    grad_sync: str = _option("all_reduce", _one_of("all_reduce", "reduce_scatter", "local_sgd", "torch_ddp"))
    shard_gradients: bool = _option(True, _flag, ("reduce_scatter",))
    bucket_mb: float = _option(25.0, _positive)
    compression: str | None = _option(None, _one_of(None, "bf16", "fp16", "powersgd"), ("all_reduce", "reduce_scatter"))
    powersgd_rank: int = _option(4, _count, ("all_reduce",))
    overlap_param_gather: bool = _option(False, _flag, ("reduce_scatter",))
    elementwise_optimizers: list[str] | None = _option(None, _optional(_list_of(_class_name)))
    sync_every: int = _option(16, _count, ("local_sgd",))
    outer_lr: float = _option(1.0, _positive, ("local_sgd",))
    outer_momentum: float = _option(0.0, _number(float, 0, 1), ("local_sgd",))
    sites: list[str] | None = _option(None, _optional(_list_of(str)), ("local_sgd",))
    deterministic: bool | str | None = _option(None, _one_of(None, False, "warn", True, "invariant"))
    seed: int | None = _option(None, _optional(_number(int, 0, 2**32)))
    micro_batches_per_step: int | None = _option(None, _optional(_count))
    pin_cpus: bool | str | list[list[int]] = _option("auto", _cpu_lists)
    num_threads: int | None = _option(None, _optional(_count))
    groups: dict[str, list[int]] | None = _option(None, _optional(_mapping_of(_list_of(_index))))
    exact_eval: bool = _option(True, _flag)
    hang_timeout_s: float | None = _option(1800.0, _optional(_positive))
    timeout: float | None = _option(None, _optional(_positive))
    start_method: str = _option("popen", _one_of("popen", "spawn", "fork", "forkserver"))
    find_unused_parameters: bool = _option(True, _flag, ("torch_ddp",))
    ddp_kwargs: dict[str, Any] | None = _option(None, _optional(_mapping_of(lambda item: item)), ("torch_ddp",))

    def __post_init__(self) -> None:
        for option in fields(self):
            given = getattr(self, option.name)
            try:
                value = option.metadata["read"](given)
            except _Expected as expected:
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
