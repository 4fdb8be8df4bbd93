"""Refuses ranks that were started with different settings."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from numbers import Number

from torch import Tensor
from torch.optim import Optimizer

from lightning_coll.comm.control import ControlChannel
from lightning_coll.engines.watchdog.beats import name_ranks
from lightning_coll.errors import RankMismatchError

_MOST_SHOWN = 8


def require_same(control: ControlChannel, subject: str, settings: Mapping[str, object]) -> None:
    """Collective. Raise on every rank unless all have equal ``settings``. Agreeing takes one small message."""
    texts = {name: _text(value) for name, value in settings.items()}
    digest = int.from_bytes(hashlib.blake2b(repr(sorted(texts.items())).encode(), digest_size=7).digest())
    largest, negated_smallest = control.vote(f"comparing {subject}", [digest, -digest])
    if largest == -negated_smallest:
        return
    everyone = control.gather(f"comparing {subject}", texts)
    lines = []
    for name in dict.fromkeys(name for theirs in everyone for name in theirs):
        holders = defaultdict(list)
        for rank, theirs in zip(control.ranks, everyone, strict=True):
            holders[theirs.get(name, "absent")].append(rank)
        if len(holders) > 1:
            values = [f"{text} on {name_ranks(ranks)}" for text, ranks in holders.items()]
            lines.append(f"  {name}: {'; '.join(_shorten(values))}")
    table = "\n".join(_shorten(lines))
    raise RankMismatchError(
        f"Ranks were started with different {subject}:\n{table}\n"
        "Start every rank with the same values. Check each node's command line, config files and code version."
    )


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
