"""Runs file operations in order, on a thread that lives only while there are some."""

import threading
from collections import deque
from collections.abc import Callable


class BackgroundJobs:
    """Once a job fails, later ones are dropped until ``wait`` raises: no removal may follow a failed write."""

    def __init__(self, on_failure: Callable[[BaseException], None]) -> None:
        self._on_failure = on_failure
        self._lock = threading.Lock()
        self._jobs: deque[Callable[[], object]] = deque()
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    @property
    def succeeded(self) -> bool:
        """Whether every job submitted so far has ended well."""
        return not self._jobs and self._error is None

    def submit(self, job: Callable[[], object]) -> None:
        with self._lock:
            if self._error is not None:
                return
            self._jobs.append(job)
            if len(self._jobs) == 1:
                # Not a daemon: the interpreter finishes the write before it exits.
                self._thread = threading.Thread(target=self._work, name="lightning-coll-checkpoint", daemon=False)
                self._thread.start()

    def wait(self) -> None:
        """Wait for all jobs, and raise the error of one that failed."""
        if self._thread is not None:
            self._thread.join()
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _work(self) -> None:
        while True:
            try:
                self._jobs[0]()
            except BaseException as error:  # or a cancelled upload would end this thread, and pass for success
                with self._lock:
                    self._error = error
                    self._jobs.clear()
                self._on_failure(error)
                return
            with self._lock:
                self._jobs.popleft()
                if not self._jobs:
                    return
