"""Deterministic mode for the length of a run, and the fingerprint that tells whether a resumed run can match."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from lightning.pytorch.trainer.states import TrainerFn
from typing_extensions import override

from lightning_coll.errors import ConfigError
from lightning_coll.local import determinism
from lightning_coll.local.fingerprint import Fingerprint, differences, take_fingerprint
from lightning_coll.local.logs import get_logger
from lightning_coll.strategy.internals.trainer_arguments import determinism_arguments
from lightning_coll.strategy.parts.part import STATE_KEY, Part

if TYPE_CHECKING:
    from lightning_coll.strategy.coll_strategy import CollStrategy

log = get_logger(__name__)


class Determinism(Part):
    """Deterministic mode for the length of a run, and the fingerprint that tells whether a resumed run can match."""

    def __init__(self, strategy: "CollStrategy") -> None:
        super().__init__(strategy)
        self._mode = True if self.options.invariant else self.options.deterministic
        self._script_mode: determinism.Mode | None = None
        self._undo = ExitStack()
        self._builds_group = False
        self._fingerprint: Fingerprint | None = None
        self._resumed: Fingerprint | None = None

    @override
    def configure_launcher(self) -> None:
        requested = self._script_mode = determinism.requested_mode()
        if self._mode is not None:
            mode, source = self._mode, f"CollStrategy(deterministic={self.options.deterministic!r})"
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
        self._builds_group = not dist.is_initialized()
        mode = self._mode
        if mode is None and determinism.requested_mode() is None and self._script_mode == determinism.current_mode():
            mode = self._script_mode  # a spawned rank, to which Lightning has carried only some of the flags
        if mode is None:
            return
        if self._builds_group:
            default = dist.Backend.default_device_backend_map.get(self.strategy.root_device.type, "gloo")
            backend = self.strategy.process_group_backend or default
        else:
            backend = str(dist.get_backend())
            self._refuse_late_change(backend)
        self._undo.enter_context(determinism.deterministic(mode, backend))

    @override
    def after_process_group(self) -> None:
        if self._builds_group:
            determinism.note_new_group()

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.strategy.lightning_module is not None and self.trainer.state.fn == TrainerFn.FITTING:
            self._resumed = checkpoint.get(STATE_KEY, {}).get("fingerprint")

    @override
    def on_train_start(self) -> None:
        # As late as this, because scripts also set flags in their hooks.
        self._fingerprint = self._take_fingerprint()
        if self.options.invariant:
            self._compare_ranks(self._fingerprint)
        resumed, self._resumed = self._resumed, None
        if resumed and self.strategy.is_global_zero and (changes := differences(resumed, self._fingerprint)):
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
        self._undo.close()

    def _take_fingerprint(self) -> Fingerprint:
        return take_fingerprint(self.strategy.root_device) | {
            "precision": str(self.trainer.precision),
            "invariant": str(self.options.invariant),
        }

    def _compare_ranks(self, own: Fingerprint) -> None:
        everyone = self.strategy.control.gather("fingerprint", own)
        odd = {rank: changes for rank, other in enumerate(everyone) if (changes := differences(own, other))}
        if odd and self.strategy.is_global_zero:
            rank, changes = next(iter(odd.items()))
            log.warning(
                "deterministic='invariant' needs the same hardware, versions and flags on all ranks, but %d of them "
                "differ from rank 0, so the result can depend on the world size. Rank 0 -> rank %d: %s.",
                len(odd),
                rank,
                "; ".join(changes),
            )

    def _refuse_late_change(self, backend: str) -> None:
        # Under invariance the backend only moves gradients and never adds them, so its algorithm has no say.
        reduces = bool(self._mode) and not self.options.invariant and dist.get_world_size() > 1
        if reduces and (missing := determinism.missing_backend_variables()):
            raise ConfigError(
                f"Rank {dist.get_rank()}: CollStrategy(deterministic={self._mode!r}) comes too late. The {backend} "
                f"process group already exists, and was built without {', '.join(missing)}. Call "
                f"lightning_coll.set_deterministic({self._mode!r}) at the top of the script, before the ranks connect."
            )
