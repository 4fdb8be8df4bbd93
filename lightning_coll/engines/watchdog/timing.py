"""The watchdog's time limits, and a way to call what may block for ever."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(kw_only=True)
class Timing:
    """Seconds as the watchdog counts them: time for which its own process was stopped or starved is left out."""

    beat_s: float = 0.5
    confirm_s: float = 2.0
    """How long a deadlock or a death must hold before it ends the job."""
    takeover_s: float = 3.0
    """How long the leader may be quiet before another rank replaces it."""
    silent_s: float = 5.0
    """A rank with no heartbeat for this long is called silent."""
    report_s: float = 60.0
    """Without progress for this long, while a rank waits, report and keep waiting."""
    patience_s: float = 600.0
    """Time in a compiler, a checkpoint or ``prepare_data`` that is not counted."""
    linger_s: float = 8.0
    """How long a rank with an exception waits to learn whether it is the only one."""
    farewell_s: float = 5.0
    """How long rank 0 keeps the store up for a rank that has not yet read its last heartbeat or an alert."""
    parting_s: float = 1.5
    """Time for the leader to write its report, and for any one step of ending the job."""
    settle_s: float = 7.0
    """How long a rank that must end may stay in native code, where no exception reaches it."""
    cleanup_s: float = 60.0
    """How long a rank may take to unwind once the job has ended."""


TIMING = Timing()


class BackgroundCall(Generic[T]):
    """Runs ``function`` on a thread that can be abandoned: a frozen store or file system never returns."""

    def __init__(self, function: Callable[[], T]) -> None:
        self.result: T | None = None
        self.error: Exception | None = None
        self._thread = threading.Thread(target=self._run, args=(function,), name="watchdog-io", daemon=True)
        self._thread.start()

    def finished(self, within_s: float) -> bool:
        self._thread.join(within_s)
        return not self._thread.is_alive()

    def wait(self, limit_s: float) -> T | None:
        """The result, or ``None`` if the call has raised or is not done in time."""
        return self.result if self.finished(limit_s) else None

    def _run(self, function: Callable[[], T]) -> None:
        try:
            self.result = function()
        except Exception as error:
            self.error = error
