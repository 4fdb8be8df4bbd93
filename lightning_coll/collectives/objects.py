"""Collectives that stay on the host. Objects are pickled, so a rank can run any code on the others."""

import pickle
from typing import Any, Literal, TypeVar, overload

from lightning_coll.collectives.handle import Handle
from lightning_coll.comm.backend import Transfer
from lightning_coll.comm.group import describe, not_a_member
from lightning_coll.comm.groups import Group, groups
from lightning_coll.errors import CollError
from lightning_coll.process.eager import never_compiled

T = TypeVar("T")


@overload
def barrier(*, group: str | Group | None = ..., async_op: Literal[False] = ...) -> None: ...
@overload
def barrier(*, group: str | Group | None = ..., async_op: Literal[True]) -> Handle[None]: ...
@never_compiled
def barrier(*, group: str | Group | None = None, async_op: bool = False) -> Handle[None] | None:
    """Wait until every member has called this, with ``async_op=True`` too. It does not wait for work on a GPU."""
    group = groups.resolve(group)
    call = describe("barrier", group)
    group.control.all_max(call)
    return Handle(Transfer(call, group.ranks), lambda: None, None) if async_op else None


@never_compiled
def broadcast_object(value: T, root: int | None = None, *, group: str | Group | None = None) -> T:
    """Return the picklable ``value`` of global rank ``root``, by default the group's first."""
    group = groups.resolve(group)
    root = group.ranks[0] if root is None else root
    call = describe("broadcast_object", group, f"root={root}")
    if root not in group:
        group.control.all_max(call)
        raise not_a_member(root, group)
    if group.size == 1:
        return group.control.broadcast(call, value)
    is_root = group.ranks[group.rank] == root
    message = group.control.broadcast(call, _pack(value) if is_root else b"", root)
    return value if is_root and isinstance(message, bytes) else _unpack(message, root)


@never_compiled
def all_gather_object(value: T, *, group: str | Group | None = None) -> list[T]:
    """Return each member's picklable ``value``, in rank order."""
    group = groups.resolve(group)
    if group.control.process_group is None:
        return [value]
    messages = group.control.gather(describe("all_gather_object", group), _pack(value))
    return [_unpack(message, rank) for rank, message in zip(group.ranks, messages, strict=True)]


def _pack(value: object) -> bytes | str:
    """The pickle, or else the reason: every rank must learn of a failure, or it would wait for the data."""
    try:
        return pickle.dumps(value)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def _unpack(message: bytes | str, rank: int) -> Any:
    if isinstance(message, str):
        raise CollError(f"Rank {rank} could not pickle its object ({message}). Send plain data instead.")
    return pickle.loads(message)
