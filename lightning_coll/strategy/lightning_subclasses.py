"""The only file that overrides private methods of Lightning's classes. It gives each a public name to implement."""

from abc import abstractmethod
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins.environments import ClusterEnvironment, SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from lightning_coll.engines.checkpoints.folders import LoggerVersion
from lightning_coll.strategy import lightning_names as names


class DDPBase(DDPStrategy):
    def on_launcher_configured(self) -> None:
        """Called in ``Trainer.__init__``, once Lightning has picked its launcher."""

    def set_group_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout

    def wrap_in_ddp(self, arguments: dict[str, Any]) -> DistributedDataParallel:
        """As ``configure_ddp``, but the communication hook is registered on any device."""
        assert self.model is not None
        self._ddp_kwargs = arguments
        self.model = wrapper = self._setup_model(self.model)
        names.register_comm_hook(wrapper, self._ddp_comm_state, self._ddp_comm_hook, self._ddp_comm_wrapper)
        return wrapper

    def move_optimizers_to_device(self) -> None:
        names.optimizers_to_device(self.optimizers, self.root_device)

    @override
    def _configure_launcher(self) -> None:
        super()._configure_launcher()
        self.on_launcher_configured()


def replace_environment(strategy: DDPStrategy, environment: ClusterEnvironment) -> None:
    """Change the cluster environment after Lightning has built its launcher around the old one."""
    strategy.cluster_environment = environment
    strategy.set_world_ranks()
    DDPStrategy._configure_launcher(strategy)


class ForkLauncherBase(names.ForkLauncher):
    """Its ranks run the exception hooks and the teardown, which Lightning runs only in their parent."""

    @classmethod
    def replace_stock(cls, strategy: DDPStrategy) -> None:
        launcher = strategy.launcher
        if type(launcher) is names.ForkLauncher:
            names.launcher.set(strategy, cls(strategy, launcher._start_method))

    @property
    def start_method(self) -> str:
        return self._start_method

    def on_rank_start(self) -> None:
        """The first thing in each new process."""

    @override
    def _wrapping_function(self, process_idx: int, trainer: Trainer | None, *args: Any, **kwargs: Any) -> None:
        self.on_rank_start()
        try:
            super()._wrapping_function(process_idx, trainer, *args, **kwargs)
        except BaseException as exception:
            if trainer is not None:
                names.interrupt(trainer, exception)
                names.tear_down(trainer)
            raise


class CombinedLoaderBase(CombinedLoader):
    @abstractmethod
    def saved_states(self) -> list[dict[str, Any]]:
        """The loaders' states as Lightning saves them, which only a resume under another strategy reads."""

    @override
    def _state_dicts(self) -> list[dict[str, Any]]:
        return self.saved_states()


class CheckpointBase(ModelCheckpoint):
    """``RankZeroCheckpoint``, as ``ModelCheckpoint`` and the adapters see it."""

    asked_for_last = False
    """Lightning has resolved ``"last"`` for the run that is starting, which the strategy would not learn otherwise."""
    resumed_last = False
    """This run was given ``ckpt_path="last"``, as the same script will be when it runs again."""
    logger_version: LoggerVersion | None = None
    """``None`` if the user has given ``dirpath``."""

    @abstractmethod
    def may_save(self, trainer: Trainer) -> bool:
        """Called on all ranks before any bookkeeping for a save."""

    @abstractmethod
    def save_file(self, trainer: Trainer, path: str) -> None:
        """Save, and tell the loggers."""

    @abstractmethod
    def save_for_stop(self, trainer: Trainer, uploads: list[Callable[[], None]]) -> str | None:
        """Save all that a resume needs as the ``last`` file, and leave the calls to the loggers in ``uploads``.

        Returns its path, unless the weights were refused.
        """

    @abstractmethod
    def may_remove(self, previous: str, current: str, stock_answer: bool) -> bool:
        """Whether the file ``previous`` goes, now that there is ``current``."""

    @abstractmethod
    def remove_file(self, trainer: Trainer, path: str) -> None: ...

    @abstractmethod
    def files_in(self, folder: str) -> list[str]:
        """The files that this callback could have saved there."""

    @abstractmethod
    def find_last(self, trainer: Trainer) -> set[str]:
        """The paths of which Lightning takes the newest for ``"last"``."""

    def resolve_dirpath(self, trainer: Trainer) -> str:
        """The folder that ``setup`` will pick."""
        return str(self._ModelCheckpoint__resolve_ckpt_dir(trainer))  # type: ignore[attr-defined]

    def save_last_file(self, trainer: Trainer) -> None:
        """Without asking ``may_save``."""
        ModelCheckpoint._save_last_checkpoint(self, trainer, self._monitor_candidates(trainer))

    @property
    @override
    def _legacy_state_key(self) -> Any:
        """Lightning's fallback when loading: take over the best files of the ``ModelCheckpoint`` that this replaced."""
        return ModelCheckpoint.__qualname__ + self.state_key.removeprefix(type(self).__qualname__)

    @override
    def _save_topk_checkpoint(self, trainer: Trainer, monitor_candidates: dict[str, Tensor]) -> None:
        if self.save_top_k != 0 and self.may_save(trainer):
            super()._save_topk_checkpoint(trainer, monitor_candidates)
        if self.save_last and self._last_global_step_saved != trainer.global_step and self.may_save(trainer):
            # Lightning goes on to "last" only after a save at this step, and would link it to an older file.
            self._last_global_step_saved, self._last_checkpoint_saved = trainer.global_step, ""

    @override
    def _save_last_checkpoint(self, trainer: Trainer, monitor_candidates: dict[str, Tensor]) -> None:
        if self.save_last and self.may_save(trainer):
            super()._save_last_checkpoint(trainer, monitor_candidates)

    @override
    def _should_save_on_exception(self, trainer: Trainer) -> bool:
        return super()._should_save_on_exception(trainer) and self.may_save(trainer)

    @override
    def _save_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        self.save_file(trainer, filepath)
        self._last_global_step_saved, self._last_checkpoint_saved = trainer.global_step, filepath

    @override
    def _should_remove_checkpoint(self, trainer: Trainer, previous: str, current: str) -> bool:
        return self.may_remove(previous, current, super()._should_remove_checkpoint(trainer, previous, current))

    @override
    def _remove_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        self.remove_file(trainer, filepath)

    @override
    def _find_last_checkpoints(self, trainer: Trainer) -> set[str]:
        return self.find_last(trainer)


def makes_own_link(callback: ModelCheckpoint) -> bool:
    return type(callback)._link_checkpoint is not ModelCheckpoint._link_checkpoint


def own_last_files(callback: ModelCheckpoint, trainer: Trainer) -> set[str] | None:
    """What a subclass offers for ``"last"``, or ``None`` if it leaves that to Lightning."""
    is_stock = type(callback)._find_last_checkpoints is ModelCheckpoint._find_last_checkpoints
    return None if is_stock else callback._find_last_checkpoints(trainer)


def saved_state(callback: ModelCheckpoint, checkpoint: dict[str, Any]) -> dict[str, Any] | None:
    states = checkpoint.get("callbacks") or {}
    return states.get(callback.state_key, states.get(callback._legacy_state_key))


def read_logger_version(trainer: Trainer) -> LoggerVersion:
    logger = trainer.logger
    if not isinstance(logger, CSVLogger | TensorBoardLogger):
        return LoggerVersion.ABSENT if logger is None else LoggerVersion.TRACKED
    # A logger that has been used has chosen its number already.
    version = names.logger_version(logger)
    has_chosen = isinstance(version, int) and names.logger_experiment(logger) is not None
    is_numbered = has_chosen or version in (None, SLURMEnvironment.job_id())
    return LoggerVersion.NUMBERED if is_numbered else LoggerVersion.GIVEN
