"""A strategy's ``deterministic`` option, which must be in force before the ranks connect."""

from contextlib import ExitStack

import torch
import torch.distributed as dist

from lightning_coll.engines.options import Options
from lightning_coll.errors import ConfigError
from lightning_coll.process import determinism


class DeterministicMode:
    def __init__(self, options: Options, backend: str | None) -> None:
        self.options = options
        self._backend = backend
        self.mode = True if self.options.invariant else self.options.deterministic
        self._script_mode: determinism.Mode | None = None
        self._undo = ExitStack()
        self._builds_group = False

    def note_script_mode(self) -> determinism.Mode | None:
        """What ``set_deterministic`` has asked for. Call it before ranks are spawned."""
        self._script_mode = determinism.requested_mode()
        return self._script_mode

    def before_process_group(self, device: torch.device) -> None:
        self._builds_group = not dist.is_initialized()
        mode = self.mode
        if mode is None and determinism.requested_mode() is None and self._script_mode == determinism.current_mode():
            mode = self._script_mode  # a spawned rank, to which Lightning has carried only some of the flags
        if mode is None:
            return
        if self._builds_group:
            default = dist.Backend.default_device_backend_map.get(device.type, "gloo")
            backend = self._backend or default
        else:
            backend = str(dist.get_backend())
            self._refuse_late_change(backend)
        determinism.hold(mode, backend, self._undo)

    def after_process_group(self) -> None:
        if self._builds_group:
            determinism.note_new_group()

    def close(self) -> None:
        self._undo.close()

    def _refuse_late_change(self, backend: str) -> None:
        # Under invariance the backend only moves gradients and never adds them, so its algorithm has no say.
        reduces = bool(self.mode) and not self.options.invariant and dist.get_world_size() > 1
        if reduces and (missing := determinism.missing_backend_variables()):
            raise ConfigError(
                f"Rank {dist.get_rank()}: CollStrategy(deterministic={self.mode!r}) comes too late. The {backend} "
                f"process group already exists, and was built without {', '.join(missing)}. Call "
                f"lightning_coll.set_deterministic({self.mode!r}) at the top of the script, before the ranks connect."
            )
