"""What the reporting callbacks share: a way to hear from all ranks, and tables with one row for each."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch.distributed as dist
from lightning.pytorch import Trainer

from lightning_coll.process.logs import FILE_ONLY
from lightning_coll.strategy.coll_strategy import CollStrategy

T = TypeVar("T")

_CONSOLE_ROWS = 32


def gather(trainer: Trainer, call: str, value: T) -> list[T]:
    """Every rank's picklable ``value``, in rank order, under any strategy."""
    if isinstance(trainer.strategy, CollStrategy):
        return trainer.strategy.context.control.gather(call, value)
    values: list[Any] = [value] * trainer.world_size
    if trainer.world_size > 1:
        dist.all_gather_object(values, value)
    return values


def log_table(log: logging.Logger, title: str, rows: Sequence[Mapping[str, object]]) -> None:
    """Log a row for each rank. A large job's table would fill the screen, so its rest goes to the file alone."""
    if len(rows) <= _CONSOLE_ROWS:
        log.info("%s\n%s", title, format_table(rows))
    else:
        log.info("%s (the first %d of %d)\n%s", title, _CONSOLE_ROWS, len(rows), format_table(rows[:_CONSOLE_ROWS]))
        log.info("%s (the rest)\n%s", title, format_table(rows[_CONSOLE_ROWS:]), extra=FILE_ONLY)


def format_table(rows: Sequence[Mapping[str, object]]) -> str:
    """Align rows under their keys, which the first row gives."""
    cells = [list(rows[0]), *([str(value) for value in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)
