"""Finds the first non-finite tensor among those noted, without waiting for a GPU unless asked to."""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor


class _Page(NamedTuple):
    step: int
    labels: list[str]
    finite: Tensor
    arrival: Any
    """On CUDA, the event after which ``finite`` can be read."""


class FiniteLog:
    def __init__(self) -> None:
        self._labels: list[str] = []
        self._sums: list[Tensor] = []
        self._pages: deque[_Page] = deque()

    def note(self, label: str, tensor: Tensor) -> None:
        """One pass over ``tensor``: a sum is finite only if all its terms are."""
        values = tensor.detach()
        values = values.coalesce().values() if values.is_sparse else values
        values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
        self._labels.append(label)
        self._sums.append(values.sum(dtype=torch.promote_types(values.dtype, torch.float32)))

    def send(self, step: int) -> None:
        """Start moving what was noted to the host."""
        labels, sums, self._labels, self._sums = self._labels, self._sums, [], []
        if sums:
            device = sums[-1].device
            finite = torch.stack([value.to(device, non_blocking=True) for value in sums]).isfinite()
            on_host = finite.to("cpu", non_blocking=True)
            arrival = torch.cuda.current_stream(device).record_event() if finite.is_cuda else None
            self._pages.append(_Page(step, labels, on_host, arrival))

    def read(self, wait: bool) -> Iterator[tuple[int, list[str]]]:
        """For each ``send`` that has arrived: its step, and the labels of the non-finite tensors in their order."""
        while self._pages:
            step, labels, finite, arrival = self._pages[0]
            if arrival is not None and not arrival.query():
                if not wait:
                    return
                arrival.synchronize()
            self._pages.popleft()
            yield (
                step,
                [] if finite.all() else [label for label, ok in zip(labels, finite.tolist(), strict=True) if not ok],
            )
