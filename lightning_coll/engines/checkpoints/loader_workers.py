"""Keeps forked loader workers alive through a stop signal, so that their rank can finish its step.

A terminal, torchrun and Slurm signal every process of a job. torch's workers die of that, and their rank then fails
before it can save.
"""

import mmap
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from types import FrameType

from torch.utils.data._utils import signal_handling
from torch.utils.data.dataloader import _BaseDataLoaderIter


class WorkerShield:
    """Made in the rank. Its workers ignore the stop signals until it is lowered."""

    def __init__(self) -> None:
        self._lowered = mmap.mmap(-1, 1)  # shared with forked children
        self._rank_pid = os.getpid()

    def lower(self) -> None:
        """Let workers be terminated again, as they are when the rank exits."""
        self._lowered[0] = 1

    def cover_if_worker(self, numbers: Sequence[int]) -> None:
        """Call in a child, right after the fork."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "__init__")
        if not any(isinstance(frame.f_locals.get("self"), _BaseDataLoaderIter) for frame in frames):
            return
        set_torch_handlers = signal_handling._set_worker_signal_handlers

        def set_handlers() -> None:
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
            set_torch_handlers()
            for number in numbers:
                signal.signal(number, self._handle)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

        set_handlers()
        # The worker's first act is to set torch's handlers. This changes only the child's copy of the module.
        signal_handling._set_worker_signal_handlers = set_handlers

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._lowered[0] or os.getppid() != self._rank_pid:
            os._exit(0)
