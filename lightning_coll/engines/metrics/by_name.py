"""Reduces named scalars, each over the ranks that hold it: one control frame, and one all-reduce for all values.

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
    value: Tensor | float | None = None
    weight: Tensor | float = 1.0


def reduce_by_name(
    group: Group, entries: Sequence[Entry], shown: str, news: bool, arrived: bool = True
) -> tuple[list[tuple[Label, Any]], bool]:
    """If any rank has ``news``, return every key that any holds with its value, in one order. Also whether all arrived.

    A rank that has not ``arrived`` needs results early. The others repeat the call until all have.
    """
    labels, mark = _labels(entries), mark_of(entries)
    largest, negated_smallest, any_news, any_early = group.control.all_max(
        CALL, [mark, -mark, news, not arrived], shown
    )
    if not any_news:
        return [], not any_early
    if largest != -negated_smallest:
        labels = _union(group.ranks, group.control.gather(CALL, labels), labels)
    return _reduce(group, labels, entries, shown), not any_early


def mark_of(entries: Sequence[Entry]) -> int:
    """Equal among ranks that hold the same keys with the same ops. Never negative."""
    return _hash(frozenset(entry.label[:2] for entry in entries))


def reduce_alike(group: Group, entries: Sequence[Entry], shown: str) -> list[tuple[Label, Any]]:
    """As ``reduce_by_name`` with no frame, for ranks that have learned that their marks are equal."""
    return _reduce(group, _labels(entries), entries, shown)


def _labels(entries: Sequence[Entry]) -> list[Label]:
    return sorted((entry.label for entry in entries), key=lambda label: label[:2])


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
def _reduce(group: Group, labels: Sequence[Label], entries: Sequence[Entry], shown: str) -> list[tuple[Label, Any]]:
    """One sum serves every op. For a minimum or maximum, each rank fills a row of its own among zeros."""
    own = {entry.label.key: entry for entry in entries if entry.value is not None}
    means, sums, maxima, minima = (
        [own.get(label.key) or Entry(label, neutral, 0.0) for label in labels if label.op == op]
        for op, neutral in _NEUTRAL.items()
    )
    rows, extremes = means + sums + maxima + minima, len(maxima) + len(minima)
    if not rows:
        return [(label, None) for label in labels]
    before, after = group.rank * extremes, (group.size - 1 - group.rank) * extremes
    table = _vector([*(row.weight for row in means), *(row.value for row in rows)], group.device)
    if extremes:
        table = torch.cat([table[:-extremes], torch.nn.functional.pad(table[-extremes:], (before, after))])
    weights, reduced = table[: len(means)], table[len(means) :]
    weighted = reduced[: len(means)].masked_fill_(weights == 0, 0).mul_(weights)  # an empty batch's mean is NaN
    group.comm.sum(table, shown).wait()
    weighted.div_(weights)
    if extremes:
        by_rank = reduced[len(rows) - extremes :].view(group.size, extremes)
        by_rank[0] = torch.cat([by_rank[:, : len(maxima)].amax(0), by_rank[:, len(maxima) :].amin(0)])
    results = {row.label.key: reduced[i].to(row.label.dtype, copy=True) for i, row in enumerate(rows)}
    return [(label, results.get(label.key)) for label in labels]


def _vector(scalars: Sequence[Any], device: torch.device) -> Tensor:
    """In float64. Numbers are filled in, since a copy from the host's memory would wait for the GPU."""

    def kind(scalar: Any) -> torch.dtype | float:
        return scalar.dtype if isinstance(scalar, Tensor) and scalar.device == device else float(scalar)

    return torch.cat(
        [
            torch.stack([scalar.reshape(()) if scalar.dim() else scalar for scalar in run]).double()
            if isinstance(value, torch.dtype)
            else torch.full((len(list(run)),), value, dtype=torch.float64, device=device)
            for value, run in groupby(scalars, kind)
        ]
    )


@lru_cache(maxsize=256)
def _hash(names: frozenset[tuple[str, ...]]) -> int:
    return int.from_bytes(hashlib.blake2b(repr(sorted(names)).encode(), digest_size=7).digest(), "big")
