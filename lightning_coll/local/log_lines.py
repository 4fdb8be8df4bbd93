"""A log record with its rank and host, and its forms as text."""

import json
import logging
import socket
import traceback
from datetime import datetime
from typing import NamedTuple

from lightning_coll.errors import ConfigError
from lightning_coll.ranks import get_global_rank


class Entry(NamedTuple):
    """Plain values only: a record kept for later would keep its arguments and stack frames alive, tensors included."""

    time: str
    level: str
    rank: int
    host: str
    logger: str
    message: str
    traceback: str | None

    @classmethod
    def of(cls, record: logging.LogRecord) -> "Entry":
        error = record.exc_info[1] if record.exc_info else None
        stacks = ["".join(traceback.format_exception(error)).rstrip() if error else None, record.stack_info]
        return cls(
            time=datetime.fromtimestamp(record.created).astimezone().isoformat(timespec="milliseconds"),
            level=record.levelname,
            rank=_rank(),
            host=socket.gethostname(),
            logger=record.name,
            message=record.getMessage(),
            traceback="\n".join(filter(None, stacks)) or None,
        )


def console_text(entry: Entry, tagged: bool) -> str:
    """Rank 0's ordinary lines are bare; anything else says where it comes from."""
    if entry.level == "INFO":
        return f"[rank {entry.rank} {entry.host}] {_body(entry)}" if tagged else _body(entry)
    return f"[rank {entry.rank} {entry.host}] {entry.level}: {_body(entry)}"


def file_text(entry: Entry) -> str:
    return f"{entry.time} [rank {entry.rank} {entry.host}] {entry.level} {entry.logger}: {_body(entry)}"


def json_text(entry: Entry) -> str:
    return json.dumps({key: value for key, value in entry._asdict().items() if value is not None})


def _body(entry: Entry) -> str:
    return f"{entry.message}\n{entry.traceback}" if entry.traceback else entry.message


def _rank() -> int:
    try:
        return get_global_rank()
    except ConfigError:  # a malformed variable is reported where it matters, perhaps by this very record
        return 0
