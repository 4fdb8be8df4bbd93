"""One launch of forked ranks, which ends as one under torchrun does."""

import contextlib
import faulthandler
import gc
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning_coll.comm.ports import ReservedPort

DEADLINE_S = 180.0
GRACE_S = 30.0
"""torchrun's time between SIGTERM and SIGKILL."""
MONITOR_S = 0.1
"""How often torchrun looks at its ranks."""


def run_job(be_rank: Callable[[int], None], world: int, logs: Path, pids: Any) -> list[int | None]:
    """Each rank's exit code, or None for one that hung. Once one has failed, the others get SIGTERM."""
    logs.mkdir(parents=True)
    port, codes, gate = ReservedPort(), {}, os.pipe()
    sys.stdout.flush()
    try:
        for rank in range(world):
            if (pid := os.fork()) == 0:
                _start_rank(be_rank, rank, world, port.number, logs, gate)
            os.setpgid(pid, pid)
            pids[rank], codes[pid] = pid, None
        os.write(gate[1], bytes(world))  # any rank may signal any other, so all must be known
        _supervise(codes)
        return list(codes.values())
    finally:
        for pid in _running(codes):
            os.killpg(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        for end in gate:
            os.close(end)


def _running(codes: dict[int, int | None]) -> list[int]:
    return [pid for pid, code in codes.items() if code is None]


def _supervise(codes: dict[int, int | None]) -> None:
    deadline, was_told = time.monotonic() + DEADLINE_S, False
    while _running(codes) and time.monotonic() < deadline:
        if any(codes.values()) and not was_told:
            time.sleep(MONITOR_S / 2)
            deadline, was_told = time.monotonic() + GRACE_S, True
            for pid in _running(codes):
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGTERM)
        time.sleep(0.01)
        for pid in _running(codes):
            if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                os.killpg(pid, signal.SIGKILL)  # its loader workers
                codes[pid] = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    for pid in _running(codes):
        os.kill(pid, signal.SIGQUIT)  # puts its stacks into its log
        time.sleep(0.3)


def _start_rank(be_rank: Callable[[int], None], rank: int, world: int, port: int, logs: Path, gate: Any) -> None:
    code = 1
    try:
        gc.freeze()  # a collection would copy every page of the parent's
        sys.stdout = sys.stderr = log = open(logs / f"rank{rank}.log", "a", buffering=1)  # noqa: SIM115
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        faulthandler.enable(log)
        faulthandler.register(signal.SIGQUIT, file=log)
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world, "LOCAL_WORLD_SIZE": world}
        place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
        os.environ.update({name: str(value) for name, value in place.items()})
        os.read(gate[0], 1)
        be_rank(rank)
        code = 0
    except SystemExit as stop:
        code = stop.code if isinstance(stop.code, int) else 1
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)
