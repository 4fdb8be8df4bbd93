"""What a stop means for a process that has launched other ranks."""

import atexit
import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import Strategy
from torch.multiprocessing import ProcessExitedException
from typing_extensions import override

from lightning_coll.engines.preemption import submitit
from lightning_coll.engines.preemption.loader_workers import shielded_fork_server
from lightning_coll.engines.preemption.signals import StopSignals, exit_code, stop_signals
from lightning_coll.strategy import lightning_names as names
from lightning_coll.strategy.lightning_subclasses import ForkLauncherBase

_CHILD_EXIT_S = 10.0


def requeue_signal(trainer: Trainer) -> int | None:
    """The signal on which Slurm should run the job again, by the environment that Lightning or the user picked."""
    environment = names.picked_environment(trainer)
    if isinstance(environment, SLURMEnvironment):
        return environment.requeue_signal if environment.auto_requeue else None
    return signal.SIGUSR1 if "SLURM_JOB_ID" in os.environ else None


def kill_children(strategy: Strategy) -> None:
    """End the ranks that this one launched, if any."""
    if isinstance(strategy.launcher, names.ScriptLauncher):
        strategy.launcher.kill(signal.SIGKILL)


def release_children(strategy: Strategy) -> None:
    """Let the ranks that this one launched exit with any status: Lightning's observer would kill all the others."""
    if isinstance(strategy.launcher, names.ScriptLauncher):
        for child in strategy.launcher.procs:
            atexit.register(_await_child, child)
        strategy.launcher.procs.clear()


def _await_child(child: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(_CHILD_EXIT_S)


class ForwardingLauncher(ForkLauncherBase):
    """The parent of spawned or forked ranks passes stop signals on to them, and exits as they do."""

    @override
    def launch(self, function: Callable[..., Any], *args: Any, trainer: Trainer | None = None, **kwargs: Any) -> Any:
        self.procs = []
        self._numbers = numbers = stop_signals(requeue_signal(trainer) if trainer else None)
        running = True

        def forward(number: int) -> None:
            while running and not self.procs:
                time.sleep(0.01)
            # A terminal sends Ctrl-C to the ranks too; ours would count as their second.
            self.kill(signal.SIGTERM if number == signal.SIGINT else number)

        signals = StopSignals(
            numbers,
            flag=lambda number: None,
            notice=forward,
            before_exit=lambda: self.kill(signal.SIGKILL),
        )
        signals.hold_submitit()
        try:
            with shielded_fork_server(numbers) if self.start_method == "forkserver" else contextlib.nullcontext():
                result = super().launch(function, *args, trainer=trainer, **kwargs)
        except ProcessExitedException as error:
            stops = {exit_code(number): number for number in (signal.SIGTERM, signal.SIGINT)}
            if error.exit_code in stops:
                signals.received.add(stops[error.exit_code])
            elif not signals.received or -error.exit_code not in numbers:  # the latter: it was still importing
                raise
        finally:
            running = False
            signals.close()
        if submitit.warning_signal() in signals.received:
            signals.release()
        if signals.received:
            raise SystemExit(min(map(exit_code, signals.received)))
        return result

    @override
    def on_rank_start(self) -> None:
        if (number := submitit.warning_signal()) and submitit.requeue_handler():
            signal.signal(number, signal.SIG_DFL)  # a forked copy; the parent calls it
        signal.pthread_sigmask(signal.SIG_UNBLOCK, self._numbers)  # the fork server has blocked them
