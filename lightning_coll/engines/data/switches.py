"""What freezing and unfreezing change in a module, none of which is in its ``state_dict``."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn


def read_switches(module: nn.Module) -> dict[str, bool]:
    return {key: getattr(owner, name) for key, owner, name in _switches(module)}


def set_switches(module: nn.Module, values: Mapping[str, bool]) -> None:
    for key, owner, name in _switches(module):
        if key in values:
            setattr(owner, name, values[key])


def _switches(module: nn.Module) -> Iterator[tuple[str, Any, str]]:
    for key, parameter in module.named_parameters():
        yield f"{key}.requires_grad", parameter, "requires_grad"
    for key, owner in module.named_modules():
        if isinstance(getattr(owner, "track_running_stats", None), bool):
            yield f"{key}.track_running_stats", owner, "track_running_stats"
