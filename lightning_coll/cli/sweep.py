"""Runs each job of a sweep in processes of its own, so that no device, setting or crash carries over to the next."""

import contextlib
import json
import math
import os
import signal
import subprocess
import sys
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.errors import CompactHydraException

from lightning_coll.engines.hydra_jobs.clock import Clock
from lightning_coll.engines.hydra_jobs.one_run import handover
from lightning_coll.engines.preemption import submitit

_RESULT = "result.json"
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class JobFailed(CompactHydraException):
    """The job has said why itself, so Hydra prints no traceback for this."""


def write_result(folder: Path, monitor: str, metrics: dict[str, float]) -> None:
    """Leave the final metrics in the run folder. JSON has no NaN or infinity, so those are text."""
    values = {name: value if math.isfinite(value) else str(value) for name, value in metrics.items()}
    result = {"monitor": monitor, "value": values.get(monitor), "metrics": values}
    (folder / _RESULT).write_text(json.dumps(result, indent=2) + "\n")


def read_result(folder: Path) -> float | None:
    """The monitored metric of the run in ``folder``, or None if its disk was too full for that, as the run has said."""
    try:
        value = json.loads((folder / _RESULT).read_text())["value"]
    except (FileNotFoundError, json.JSONDecodeError):
        return None
    return None if value is None else float(value)


def run_in_subprocess() -> float | None:
    """Run Hydra's current job as a command, and return its monitored metric."""
    hydra = HydraConfig.get()
    arguments, variables = handover(Clock())
    command = [sys.executable, "-m", "lightning_coll", *arguments]
    job = subprocess.Popen(command, cwd=hydra.runtime.cwd, env=os.environ | variables, start_new_session=True)
    stops: list[int] = []

    def pass_on(number: int, _: object) -> None:
        stops.append(number)
        job.send_signal(signal.SIGTERM if number == signal.SIGHUP else number)

    warning = submitit.warning_signal()
    numbers = {*_STOP_SIGNALS, warning or signal.SIGTERM}
    heard = [number for number in numbers if signal.getsignal(number) is not signal.SIG_IGN]  # nohup ignores one
    handlers = {number: signal.signal(number, pass_on) for number in heard}
    try:
        code = job.wait()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)  # ranks and loader workers that a failure left behind
    if warning in stops and (requeue := submitit.requeue_handler()):
        requeue(warning, None)
    if stops:
        raise SystemExit(128 + stops[0])
    if code:
        raise JobFailed(f"Job {hydra.job.num} ended with code {code}. See above, and in {hydra.runtime.output_dir}.")
    return read_result(Path(hydra.runtime.output_dir))
