"""Medians, and how far to trust them."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Estimate:
    """A median of ``count`` samples, and an interval for it."""

    median: float
    low: float
    high: float
    count: int

    def __format__(self, spec: str) -> str:
        interval = f" ({self.low:{spec}} to {self.high:{spec}})" if self.count > 1 else ""
        return f"{self.median:{spec}}{interval}"


def estimate(samples: Sequence[float]) -> Estimate:
    """The median with the sign test's 95% interval, which assumes no distribution. Under 9 samples it is the range."""
    ordered, count = sorted(samples), len(samples)
    trimmed = 0
    while 40 * sum(math.comb(count, below) for below in range(trimmed + 2)) <= 2**count:
        trimmed += 1
    return Estimate(statistics.median(ordered), ordered[trimmed], ordered[-1 - trimmed], count)


def paired_ratio(above: Sequence[float], below: Sequence[float]) -> Estimate:
    """Divide round by round, so that a slow spell of the machine cancels."""
    return estimate([a / b for a, b in zip(above, below, strict=True)])
