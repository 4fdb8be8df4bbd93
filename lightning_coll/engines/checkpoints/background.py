"""Runs file operations in order, on threads that live only as long as these do."""

from collections.abc import Callable
from threading import Thread


class BackgroundJobs:
    """Once a job fails, later ones are dropped until ``wait`` raises: no removal may follow a failed write."""

    def __init__(self, on_failure: Callable[[BaseException], None]) -> None:
        self._on_failure = on_failure
        self._last: Thread | None = None
        self._error: BaseException | None = None

    @property
    def succeeded(self) -> bool:
        """Whether every job submitted so far has ended well."""
        return not (self._last and self._last.is_alive()) and self._error is None

    def submit(self, job: Callable[[], object]) -> None:
        # Not a daemon: the interpreter finishes the write before it exits.
        thread = Thread(target=self._work, args=(self._last, job), name="lightning-coll-checkpoint", daemon=False)
        thread.start()
        self._last = thread

    def wait(self) -> None:
        """Wait for all jobs, and raise the error of one that failed."""
        if self._last is not None:
            self._last.join()
        error, self._error, self._last = self._error, None, None
        if error is not None:
            raise error

    def _work(self, previous: Thread | None, job: Callable[[], object]) -> None:
        if previous is not None:
            previous.join()
        try:
            if self._error is None:
                job()
        except BaseException as error:  # or a cancelled upload would end this thread, and pass for success
            self._error = error
            self._on_failure(error)
