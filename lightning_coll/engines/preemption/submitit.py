"""submitit warns its jobs with a signal, whose handler requeues the job and exits at once, wherever training stands."""

import os
import signal
import sys
from collections.abc import Callable
from typing import Any


def warning_signal() -> int | None:
    """The signal with which submitit warns this job, if it runs under submitit."""
    if "SUBMITIT_EXECUTOR" not in os.environ:
        return None
    return getattr(signal, f"SIG{os.environ.get('SUBMITIT_PREEMPT_SIGNAL', 'USR2')}", None)


def requeue_handler() -> Callable[[int, Any], object] | None:
    """submitit's handler of that signal, if it is in place in this process."""
    handler = signal.getsignal(number) if (number := warning_signal()) else None
    owner = type(getattr(handler, "__self__", None))
    return handler if callable(handler) and owner.__module__.startswith("submitit.") else None


def is_main_program() -> bool:
    """Whether this process's command line is submitit's, and not that of the code that it runs."""
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    return spec is not None and spec.name.startswith("submitit.")
