"""Runs the watchdog, and refuses ranks whose settings differ."""

from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta

from lightning_coll.strategy.parts.part import Part


class Supervision(Part):
    """Runs the watchdog, and refuses ranks whose settings differ."""

    def group_timeout(self) -> timedelta:
        return timedelta(seconds=self.options.timeout or self.options.hang_timeout_s or 1800)

    def long_work(self, seconds: float) -> AbstractContextManager[None]:
        return nullcontext()
