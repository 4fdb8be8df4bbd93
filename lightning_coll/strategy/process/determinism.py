"""Deterministic mode for the length of a run, and the fingerprint that tells whether a resumed run can match."""

from typing import Any

from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from typing_extensions import override

from lightning_coll.engines.checkpoints.format import STATE_KEY
from lightning_coll.engines.process.determinism import DeterministicMode
from lightning_coll.errors import ConfigError
from lightning_coll.process.fingerprint import Fingerprint, differences, take_fingerprint
from lightning_coll.process.logs import get_logger
from lightning_coll.strategy.adapter import Adapter
from lightning_coll.strategy.context import RunContext
from lightning_coll.strategy.lightning_names import determinism_arguments

log = get_logger(__name__)


class Determinism(Adapter):
    def __init__(self, context: RunContext, backend: str | None) -> None:
        super().__init__(context)
        self._setting = DeterministicMode(self.options, backend)
        self._fingerprint: Fingerprint | None = None
        self._resumed: Fingerprint | None = None

    @override
    def configure_launcher(self, ddp: DDPStrategy) -> None:
        requested = self._setting.note_script_mode()
        if self._setting.mode is not None:
            mode, source = self._setting.mode, f"CollStrategy(deterministic={self.options.deterministic!r})"
        elif requested is not None:
            mode, source = requested, f"set_deterministic({requested!r})"
        else:
            return
        deterministic, benchmark = determinism_arguments()
        if deterministic is not None and deterministic != mode:
            raise ConfigError(
                f"{source} conflicts with Trainer(deterministic={deterministic!r}). Remove the Trainer's argument."
            )
        if mode and benchmark:
            raise ConfigError(
                f"{source} conflicts with Trainer(benchmark=True), which picks cuDNN's kernels by timing them. "
                "Remove the Trainer's argument."
            )

    @override
    def before_process_group(self) -> None:
        self._setting.before_process_group(self.context.device)

    @override
    def after_process_group(self) -> None:
        self._setting.after_process_group()

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.context.has_trainer and self.trainer.state.fn == TrainerFn.FITTING:
            self._resumed = checkpoint.get(STATE_KEY, {}).get("fingerprint")

    @override
    def on_train_start(self) -> None:
        # As late as this, because scripts also set flags in their hooks.
        self._fingerprint = take_fingerprint(self.context.device) | {
            "precision": str(self.trainer.precision),
            "invariant": str(self.options.invariant),
        }
        if self.options.invariant:
            self._compare_ranks(self._fingerprint)
        resumed, self._resumed = self._resumed, None
        if resumed and self.context.rank == 0 and (changes := differences(resumed, self._fingerprint)):
            expects_bits = "True" in (run.get("deterministic algorithms") for run in (resumed, self._fingerprint))
            (log.warning if expects_bits else log.info)(
                "The checkpoint was made with another set-up, so this run may not match the uninterrupted one bit "
                "for bit. Changed: %s.",
                "; ".join(changes),
            )

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._fingerprint is not None:
            checkpoint[STATE_KEY]["fingerprint"] = dict(self._fingerprint)

    @override
    def teardown(self) -> None:
        self._resumed = None
        self._setting.close()

    def _compare_ranks(self, own: Fingerprint) -> None:
        everyone = self.context.control.gather("fingerprint", own)
        odd = {rank: changes for rank, other in enumerate(everyone) if (changes := differences(own, other))}
        if odd and self.context.rank == 0:
            rank, changes = next(iter(odd.items()))
            log.warning(
                "deterministic='invariant' needs the same hardware, versions and flags on all ranks, but %d of them "
                "differ from rank 0, so the result can depend on the world size. Rank 0 -> rank %d: %s.",
                len(odd),
                rank,
                "; ".join(changes),
            )
