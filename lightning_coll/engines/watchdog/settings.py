"""Refuses ranks that were started with different settings."""

import hashlib
from collections.abc import Mapping, Sequence
from numbers import Number

from torch import Tensor
from torch.optim import Optimizer

from lightning_coll.comm.control import ControlChannel
from lightning_coll.engines.watchdog.heartbeat import name_ranks
from lightning_coll.errors import RankMismatchError

_MOST_SHOWN = 8


def require_same(control: ControlChannel, subject: str, settings: Mapping[str, object]) -> None:
    """Collective. Raise on every rank unless all have equal ``settings``. Agreeing takes one small message."""
    texts = {name: _text(value) for name, value in settings.items()}
    digest = int.from_bytes(hashlib.blake2b(repr(sorted(texts.items())).encode(), digest_size=7).digest(), "big")
    largest, negated_smallest = control.all_max(f"comparing {subject}", [digest, -digest])
    if largest == -negated_smallest:
        return
    everyone = control.gather(f"comparing {subject}", texts)
    lines = []
    for name, holders in differences(dict(zip(control.ranks, everyone, strict=True))).items():
        values = [f"{text or 'absent'} on {name_ranks(ranks)}" for text, ranks in holders.items()]
        lines.append(f"  {name}: {'; '.join(_shorten(values))}")
    table = "\n".join(_shorten(lines))
    raise RankMismatchError(
        f"Ranks were started with different {subject}:\n{table}\n"
        "Start every rank with the same values. Check each node's command line, config files and code version."
    )


def differences(by_rank: Mapping[int, Mapping[str, str]]) -> dict[str, dict[str | None, list[int]]]:
    """For each setting that is not the same everywhere, the ranks that hold each value. ``None`` is for none."""
    found: dict[str, dict[str | None, list[int]]] = {name: {} for theirs in by_rank.values() for name in theirs}
    for name, holders in found.items():
        for rank, theirs in by_rank.items():
            holders.setdefault(theirs.get(name), []).append(rank)
    return {name: holders for name, holders in found.items() if len(holders) > 1}


def optimizer_settings(optimizers: Sequence[Optimizer]) -> dict[str, object]:
    """Each group's learning rate and other plain hyperparameters."""
    settings: dict[str, object] = {}
    for i, optimizer in enumerate(optimizers):
        settings[f"optimizer {i}"] = type(optimizer).__name__
        for j, group in enumerate(optimizer.param_groups):
            for name, value in group.items():
                if isinstance(value, Tensor) and value.numel() == 1:
                    value = value.item()
                if isinstance(value, Number | tuple):
                    settings[f"{name} (optimizer {i}, group {j})"] = value
    return settings


def _text(value: object) -> str:
    """Equal for equal values: an object's own ``repr`` may hold an address or a device."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(f"{name!r}: {_text(item)}" for name, item in value.items())) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, str):
        return repr(value)
    return str(value) if value is None or isinstance(value, Number) else type(value).__name__


def _shorten(items: list[str]) -> list[str]:
    return items if len(items) <= _MOST_SHOWN else [*items[:_MOST_SHOWN], f"  and {len(items) - _MOST_SHOWN} more"]
