"""Lightning's signal handling, launchers and loops, as far as an agreed stop needs them."""

import atexit
import contextlib
import signal
import subprocess
import time
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher, _SubprocessScriptLauncher
from lightning.pytorch.trainer.call import _interrupt
from torch.multiprocessing import ProcessExitedException

from lightning_coll.engines.checkpoints.signals import StopSignals, exit_code
from lightning_coll.strategy.patches import Patches

_CHILD_EXIT_S = 10.0


def disable_stock_handling(trainer: Trainer, patches: Patches) -> None:
    """Lightning's handlers call collectives and save, and its per-batch broadcast makes the host wait for the GPU."""
    trainer._signal_connector.received_sigterm = False
    patches.set(trainer._signal_connector, "register_signal_handlers", _nothing)
    patches.set(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", _nothing)


def _nothing() -> None:
    pass


def mark_sigterm(trainer: Trainer) -> None:
    """Set ``trainer.received_sigterm``. The loops raise when they see it, so it must wait for the agreement."""
    trainer._signal_connector.received_sigterm = True


def watch_evaluation(
    trainer: Trainer, patches: Patches, before_batch: Callable[[], None], after_batches: Callable[[], None]
) -> None:
    """Call ``before_batch`` before each evaluation batch, and ``after_batches`` before results are reduced."""

    def before(action: Callable[[], None]) -> Callable[..., Any]:
        def wrapper(original: Callable[..., Any], *args: Any) -> Any:
            action()
            return original(*args)

        return wrapper

    for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        patches.wrap(loop, "_evaluation_step", before(before_batch))
        patches.wrap(loop, "_store_dataloader_outputs", before(after_batches))
    patches.wrap(trainer.predict_loop, "_predict_step", before(before_batch))
    patches.wrap(trainer.predict_loop, "on_run_end", before(after_batches))


def is_accumulating(trainer: Trainer) -> bool:
    return trainer.fit_loop.epoch_loop._should_accumulate()


def requeue_path(trainer: Trainer) -> str:
    """The file that Lightning resumes from by itself under Slurm."""
    return trainer._checkpoint_connector.hpc_save_path(trainer.default_root_dir)


def kill_children(strategy: DDPStrategy) -> None:
    """End the ranks that this one launched, if any."""
    if isinstance(strategy.launcher, _SubprocessScriptLauncher):
        strategy.launcher.kill(signal.SIGKILL)


def release_children(strategy: DDPStrategy) -> None:
    """Let the ranks that this one launched exit with any status: Lightning's observer would kill all the others."""
    if isinstance(strategy.launcher, _SubprocessScriptLauncher):
        for child in strategy.launcher.procs:
            atexit.register(_await_child, child)
        strategy.launcher.procs.clear()


def _await_child(child: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(_CHILD_EXIT_S)


def forks_ranks(strategy: DDPStrategy) -> bool:
    """Whether the script's own process is no rank, but the parent of spawned or forked ones."""
    return isinstance(strategy.launcher, _MultiProcessingLauncher)


def forward_signals_to_ranks(strategy: DDPStrategy) -> None:
    launcher = strategy.launcher
    if type(launcher) is _MultiProcessingLauncher:
        strategy._launcher = _ForwardingLauncher(strategy, launcher._start_method)


class _ForwardingLauncher(_MultiProcessingLauncher):
    """The parent of spawned or forked ranks passes stop signals on to them, and exits as they do."""

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Trainer | None = None, **kwargs: Any) -> Any:
        self.procs = []
        running = True

        def forward(number: int) -> None:
            while running and not self.procs:
                time.sleep(0.01)
            self.kill(signal.SIGTERM)  # a terminal sends Ctrl-C to the ranks too; ours would count as their second

        signals = StopSignals(
            (signal.SIGTERM, signal.SIGINT),
            flag=lambda number: None,
            notice=forward,
            before_exit=lambda: self.kill(signal.SIGKILL),
        )
        try:
            result = super().launch(function, *args, trainer=trainer, **kwargs)
        except ProcessExitedException as error:
            stops = {exit_code(number): number for number in (signal.SIGTERM, signal.SIGINT)}
            if error.exit_code in stops:
                signals.received.add(stops[error.exit_code])
            elif not signals.received or -error.exit_code not in stops.values():  # the latter: it was still importing
                raise
        finally:
            running = False
            signals.close()
        if signals.received:
            raise SystemExit(min(map(exit_code, signals.received)))
        return result

    def _wrapping_function(self, process_idx: int, trainer: Trainer | None, *args: Any, **kwargs: Any) -> None:
        """In the rank. Lightning runs the exception hooks and the teardown only in the parent."""
        try:
            super()._wrapping_function(process_idx, trainer, *args, **kwargs)
        except BaseException as exception:
            if trainer is not None:
                _interrupt(trainer, exception)
                trainer._teardown()
            raise
