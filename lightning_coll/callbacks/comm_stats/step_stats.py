"""What timed spans add up to: each rank's costs, the stragglers among ranks, and a timeline."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_coll.callbacks.comm_stats.step_timer import BATCH, DATA, WAIT, Span

_KINDS = (BATCH, DATA, WAIT)
WINDOW = 60
"""Steps over which a rank must be slow to be named while training goes on."""
SHORTEST_RUN = 9
_NOISE_S = 0.005


class Costs(NamedTuple):
    """One rank's figures for some steps."""

    seconds: np.ndarray
    """One row for each step: the whole step, its wait for data, and its wait for other ranks."""
    bytes_sent: int
    peak_bytes: int

    @classmethod
    def of(cls, spans: Iterable[Span], steps: range, bytes_sent: int, peak_bytes: int) -> "Costs":
        seconds = np.zeros((len(steps), len(_KINDS)))
        for span in spans:
            if span.step in steps:  # training may end in the middle of a step
                seconds[span.step - steps.start, _KINDS.index(span.kind)] += span.seconds
        return cls(seconds, bytes_sent, peak_bytes)


class Totals:
    """Any number of one rank's ``Costs``, added up."""

    def __init__(self, *parts: Costs) -> None:
        self._steps = self._bytes_sent = self._peak_bytes = 0
        self._seconds = np.zeros(len(_KINDS))
        for costs in parts:
            self.add(costs)

    def add(self, costs: Costs) -> None:
        self._steps += len(costs.seconds)
        self._seconds += costs.seconds.sum(0)
        self._bytes_sent += costs.bytes_sent
        self._peak_bytes = max(self._peak_bytes, costs.peak_bytes)

    def per_step(self) -> dict[str, float]:
        step, data, wait = (1000 * self._seconds / self._steps).tolist()
        return {
            "step_time_ms": step,
            "data_wait_ms": data,
            "exposed_comm_ms": wait,
            "bytes_sent": self._bytes_sent / self._steps,
            "peak_memory_mb": self._peak_bytes / 2**20,
        }


class Stragglers:
    """Finds ranks that are slower than the median rank in each third of the recent steps.

    Step times are equal on all ranks, since the fast ones wait. Only the time outside waits tells them apart.
    """

    def __init__(self, threshold: float) -> None:
        self._threshold = threshold
        self._recent: np.ndarray | None = None  # rank, step, kind
        self.named: set[int] = set()

    def observe(self, ranks: Sequence[Costs]) -> None:
        new = np.stack([costs.seconds for costs in ranks])
        joined = new if self._recent is None else np.concatenate([self._recent, new], axis=1)
        self._recent = joined[:, -max(WINDOW, new.shape[1]) :]

    def find(self, least_steps: int) -> dict[int, str]:
        """The stragglers that have not been named before, with the evidence."""
        if self._recent is None or self._recent.shape[1] < least_steps:
            return {}
        slow = np.all([self._is_slow(third.mean(1)) for third in np.array_split(self._recent, 3, axis=1)], axis=0)
        found = {
            rank: _evidence(self._recent, rank) for rank in np.flatnonzero(slow).tolist() if rank not in self.named
        }
        self.named.update(found)
        return found

    def _is_slow(self, means: np.ndarray) -> np.ndarray:
        step, _, wait = means.T
        delay = step - wait - _median(step - wait)
        # Measured against the step, so that noise in a step that is nearly all communication names nobody.
        return delay > np.maximum(self._threshold * (step - delay), _NOISE_S)


def _evidence(seconds: np.ndarray, rank: int) -> str:
    step, data, wait = 1000 * seconds.mean(1).T
    busy = step - wait
    in_loader = data[rank] - _median(data) > (busy[rank] - _median(busy)) / 2
    advice = (
        "loading data: check its storage, its loader's workers and its CPUs"
        if in_loader
        else "computing: check its device, its batch sizes and work that it alone does"
    )
    return (
        f"over {seconds.shape[1]} steps it worked for {busy[rank]:.1f} ms a step against the median rank's "
        f"{_median(busy):.1f} ms, and the others wait for it. The time goes in {advice}."
    )


def _median(values: np.ndarray) -> float:
    """The lower one, so that one of two ranks can be slow."""
    return float(np.quantile(values, 0.5, method="lower"))


def trace_events(ranks: Iterable[tuple[str, Sequence[Span]]]) -> dict[str, Any]:
    """Chrome's trace format, which Perfetto opens: one process for each rank's host name and spans."""
    events: list[dict[str, Any]] = []
    for rank, (host, spans) in enumerate(ranks):
        track = {"pid": rank + 1, "tid": rank + 1}  # viewers take process 0 for the idle task
        events.append({"ph": "M", "name": "process_name", "args": {"name": f"rank {rank} ({host})"}, **track})
        events.append({"ph": "M", "name": "process_sort_index", "args": {"sort_index": rank}, **track})
        for span in sorted(spans, key=lambda span: (span.start_s, -span.seconds)):
            # Both ends are rounded, not the length, or a span could stick out of the one around it.
            start, end = round(1e6 * span.start_s), round(1e6 * (span.start_s + span.seconds))
            events.append({"ph": "X", "name": span.name, "cat": span.kind, "ts": start, "dur": end - start, **track})
    return {"traceEvents": events, "displayTimeUnit": "ms"}
