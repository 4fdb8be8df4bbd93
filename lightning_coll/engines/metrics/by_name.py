"""Reduces named scalars, each over the ranks that hold it: one control frame, and one collective for all values.

Names travel only when ranks hold different ones. Values stay on the device, so the host never waits for it.
"""

import hashlib
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_coll.comm.groups import Group
from lightning_coll.errors import RankMismatchError

CALL = "self.log(sync_dist=True)"

_NEUTRAL = {"mean": 0.0, "sum": 0.0, "max": -torch.inf, "min": torch.inf}


class Label(NamedTuple):
    """What ranks tell each other about one value."""

    op: str
    """``"mean"``, ``"sum"``, ``"max"`` or ``"min"``. Any other is agreed on, and left to the caller to reduce."""
    key: str
    dtype: torch.dtype
    origin: str
    """For errors: the call and its line."""
    details: Any
    """Picklable: what a rank that did not log the key needs in order to publish it."""


class Entry(NamedTuple):
    label: Label
    value: Tensor | None = None
    weight: Tensor | float = 1.0


def reduce_by_name(
    group: Group, entries: Sequence[Entry], shown: str, news: bool, arrived: bool = True
) -> tuple[list[tuple[Label, Any]], bool]:
    """If any rank has ``news``, return every key that any holds with its value, in one order. Also whether all arrived.

    A rank that has not ``arrived`` needs results early. The others repeat the call until all have.
    """
    entries = sorted(entries, key=lambda entry: entry.label[:2])
    labels = [entry.label for entry in entries]
    mark = _hash(tuple(label[:2] for label in labels))
    largest, negated_smallest, any_news, any_early = group.control.all_max(
        CALL, [mark, -mark, news, not arrived], shown
    )
    if not any_news:
        return [], not any_early
    if largest != -negated_smallest:
        labels = _union(group.ranks, group.control.gather(CALL, labels), labels)
    scalars = [label for label in labels if label.op in _NEUTRAL]
    values = dict(zip((label.key for label in scalars), _reduce(group, scalars, entries), strict=True))
    return [(label, values.get(label.key)) for label in labels], not any_early


def _union(ranks: Sequence[int], by_rank: Sequence[Sequence[Label]], own: Sequence[Label]) -> list[Label]:
    first: dict[str, tuple[int, Label]] = {}
    for rank, labels in zip(ranks, by_rank, strict=True):
        for label in labels:
            other_rank, other = first.setdefault(label.key, (rank, label))
            if other.op != label.op:
                raise RankMismatchError(
                    f"Ranks log one key in different ways:\n  rank {other_rank}: {other.origin}, as a {other.op}\n"
                    f"  rank {rank}: {label.origin}, as a {label.op}\n"
                    "Use the same reduce_fx on every rank, or different names."
                )
    merged = {key: label for key, (_, label) in first.items()} | {label.key: label for label in own}
    return sorted(merged.values(), key=lambda label: label[:2])


@torch.no_grad()
def _reduce(group: Group, labels: Sequence[Label], entries: Sequence[Entry]) -> list[Tensor]:
    """Gather all values and fold them here: one message serves every op, and every rank gets the same bits."""
    if not labels:
        return []
    own = {entry.label.key: entry for entry in entries}
    table = torch.zeros(group.size, 2, len(labels), dtype=torch.float64, device=group.device)
    for label, value, weight in zip(labels, table[group.rank, 0], table[group.rank, 1], strict=True):
        entry = own.get(label.key)
        if entry is None or entry.value is None:
            value.fill_(_NEUTRAL[label.op])
        else:
            _store(value, entry.value)
            _store(weight, entry.weight)
    group.comm.all_gather(table.view(-1), CALL).wait()
    results: list[Tensor] = []
    for op, alike in groupby(labels, key=lambda label: label.op):
        values, weights = table[:, :, len(results) : len(results) + len(list(alike))].unbind(1)
        results.extend(_fold(op, values, weights))
    return [result.to(label.dtype, copy=True) for label, result in zip(labels, results, strict=True)]


def _store(slot: Tensor, value: Tensor | float) -> None:
    if isinstance(value, Tensor) and value.device == slot.device:
        slot.copy_(value.reshape(()))
    else:
        slot.fill_(float(value))  # a copy from the host's memory would wait for the GPU


def _fold(op: str, values: Tensor, weights: Tensor) -> Tensor:
    if op == "mean":  # the mean of an empty batch is NaN, and must not count
        return torch.where(weights != 0, values * weights, 0).sum(0) / weights.sum(0)
    return values.sum(0) if op == "sum" else values.amax(0) if op == "max" else values.amin(0)


@lru_cache(maxsize=256)
def _hash(names: tuple[tuple[str, ...], ...]) -> int:
    return int.from_bytes(hashlib.blake2b(repr(names).encode(), digest_size=7).digest(), "big")
