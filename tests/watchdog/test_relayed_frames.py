"""Above four ranks, most wait for a neighbour that waits too. The report must still name the rank that is at fault."""

import os
import signal
import time
from functools import partial

import pytest

from tests.watchdog.drill import STRIKE, Ending, fit, line_of, strike

pytestmark = pytest.mark.slow


def test_a_late_rank():
    def stuck(module):
        if module.global_rank == 3:
            time.sleep(1e6)

    headline, _, others, _ = Ending(6, lambda: fit(stuck, {"hang_timeout_s": 4})).report().splitlines()
    assert headline.endswith(f"Rank 3 did not arrive: it is in user code at {line_of(stuck, 'sleep')}.")
    assert others.split()[:9] == ["ranks", "0-2,", "4-5", "step", "2", "waits", "in", "gradient", "exchange"]


@pytest.mark.parametrize("apart", [False, True])
def test_a_killed_rank(apart):
    def kill(module):
        strike(module, 3, partial(os.kill, os.getpid(), signal.SIGKILL))

    report = Ending(6, lambda: fit(kill, apart=apart)).report()
    assert report.startswith(f"[watchdog] Rank 3 was killed or crashed, last seen in user code at {STRIKE}.")


def test_a_rank_that_raises():
    def fail(module):
        if module.global_rank == 3:
            raise ValueError("bad batch")

    report = Ending(6, lambda: fit(fail)).report()
    assert report.startswith(f"[watchdog] Rank 3 failed with ValueError at {line_of(fail, 'raise')}.")
