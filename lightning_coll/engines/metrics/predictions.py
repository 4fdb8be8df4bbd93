"""Joins the predictions that the ranks made for one loader: each sample once, in the dataset's order."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_coll.errors import CollError

_GIVE_INDEX = (
    "Let predict_step return each sample's position or id too, and pass it as in "
    "gather_predictions(outputs, index=lambda output: output['id'])."
)


class Share(NamedTuple):
    """What one rank has predicted."""

    outputs: list[Any]
    indices: list[Any]
    """For each output: a list with one index for each row, a single index for a whole item, or None if unknown."""
    dataset_size: int | None = None
    is_of_one_dataset: bool = True
    """Whether an index is known to mean the same sample on all ranks."""


class _Batch(NamedTuple):
    rank: int
    size: int


class _NotRowsError(CollError):
    """An output does not have one row for each sample."""


def join(shares: Sequence[Share]) -> Any:
    """``shares`` are in rank order. Returns None if nothing was predicted."""
    outputs = [output for share in shares for output in share.outputs]
    indices = [(rank, index) for rank, share in enumerate(shares) for index in share.indices]
    if not outputs:
        return None
    for rank, index in indices:
        if index is None:
            raise CollError(f"On rank {rank}, the loader does not tell which samples a batch holds. {_GIVE_INDEX}")
    if not all(isinstance(index, list) for _, index in indices):
        return [outputs[at] for at in _order(shares, indices)]
    order = _order(shares, [(rank, one) for rank, index in indices for one in index])
    return _join(outputs, [_Batch(rank, len(index)) for rank, index in indices], order, "output")


def _order(shares: Sequence[Share], samples: list[tuple[int, Any]]) -> list[int]:
    """Of these pairs of a rank and an index, the place of the first with each index, by rising index."""
    if len({share.dataset_size for share in shares}) > 1:
        sizes = [share.dataset_size for share in shares]
        rank = next(rank for rank, size in enumerate(sizes) if size != sizes[0])
        raise CollError(f"The dataset has {sizes[0]} samples on rank 0 and {sizes[rank]} on rank {rank}. {_GIVE_INDEX}")
    first: dict[Any, int] = {}
    try:
        for at, (rank, index) in enumerate(samples):
            earlier = samples[first.setdefault(index, at)][0]
            if earlier != rank and not shares[rank].is_of_one_dataset:
                raise CollError(
                    f"Ranks {earlier} and {rank} have both predicted index {index!r}, with no distributed sampler to "
                    f"say that it is one sample. Leave use_distributed_sampler on. Or: {_GIVE_INDEX}"
                )
        return [first[index] for index in sorted(first)]
    except TypeError as error:
        raise CollError(f"The samples' indices cannot be put in order ({error}). {_GIVE_INDEX}") from None


def _join(values: list[Any], batches: list[_Batch], order: list[int], path: str) -> Any:
    """``values`` has the same part of each batch's output."""
    first = values[0]
    for value, batch in zip(values, batches, strict=True):
        if _layout(value) != _layout(first):
            raise _NotRowsError(
                f"{path} is {_layout(first)} in a batch of rank {batches[0].rank}, and {_layout(value)} in one of rank "
                f"{batch.rank}. Let predict_step return the same fields for every batch."
            )
    if first is None:
        return None
    if isinstance(first, Mapping):
        joined = {key: _join([value[key] for value in values], batches, order, f"{path}[{key!r}]") for key in first}
        return type(first)(**joined) if is_dataclass(first) else joined
    if is_dataclass(first):
        whole = copy.copy(first)
        for name in (field.name for field in fields(first)):
            column = _join([getattr(value, name) for value in values], batches, order, f"{path}.{name}")
            object.__setattr__(whole, name, column)  # it may be frozen
        return whole
    if isinstance(first, list | tuple):
        return _join_sequences(values, batches, order, path)
    _check_rows(values, batches, path)
    filled = [value for value in values if len(value)] or values
    if len({value.shape[1:] for value in filled}) > 1:  # each batch was padded to a length of its own
        return _rows(values, order)
    return (torch.cat(filled) if isinstance(first, Tensor) else np.concatenate(filled))[order]


def _join_sequences(values: list[Any], batches: list[_Batch], order: list[int], path: str) -> Any:
    """A list or tuple holds either fields, as ``(logits, labels)`` does, or one entry for each sample."""
    first, is_named = values[0], hasattr(values[0], "_fields")
    may_be_rows = not is_named and all(len(value) == batch.size for value, batch in zip(values, batches, strict=True))
    if len(set(map(len, values))) > 1 or (may_be_rows and all(entry is None for entry in first)):
        _check_rows(values, batches, path)
        return _rows(values, order)
    parts = []
    try:
        for at, part in enumerate(zip(*values, strict=True)):
            parts.append(_join(list(part), batches, order, f"{path}[{at}]"))
    except _NotRowsError:
        # A batch of two must not make samples of ``(logits, loss)``.
        are_alike = len({getattr(entry, "ndim", None) for entry in first if entry is not None}) < 2
        if may_be_rows and are_alike and (isinstance(first, list) or all(part is None for part in parts)):
            return _rows(values, order)
        raise
    if may_be_rows and isinstance(first, list):
        raise CollError(
            f"On every rank, {path} is a list of {len(first)} with {len(first)} rows each, so it could hold fields or "
            "samples. Let predict_step return fields as a tuple or dict, and samples stacked."
        )
    return type(first)(*parts) if is_named else type(first)(parts)


def _layout(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a mapping of {sorted(map(repr, value))}"
    return "a Tensor" if isinstance(value, Tensor) else f"a {type(value).__name__}"


def _check_rows(values: list[Any], batches: list[_Batch], path: str) -> None:
    for value, batch in zip(values, batches, strict=True):
        has_rows = isinstance(value, list | tuple) or (isinstance(value, Tensor | np.ndarray) and value.ndim > 0)
        if not has_rows or len(value) != batch.size:
            found = f"has {len(value)} rows" if has_rows else f"is a single {type(value).__name__}"
            raise _NotRowsError(
                f"On rank {batch.rank}, {path} {found} for a batch of {batch.size} samples. Let predict_step return "
                "tensors, arrays or lists with one row for each sample, and leave out values of a whole batch."
            )


def _rows(values: list[Any], order: list[int]) -> list[Any]:
    rows = [row for value in values for row in value]
    # A view would take its whole batch along each time it is pickled.
    return [rows[at].clone() if isinstance(rows[at], Tensor) else rows[at] for at in order]
