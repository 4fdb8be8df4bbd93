"""Which checkpoint a run starts from, and which run its own checkpoints belong to."""

import os
from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.trainer.states import TrainerFn

from lightning_coll.engines.checkpoints import folders, identity, storage
from lightning_coll.engines.checkpoints.folders import LoggerVersion, Place
from lightning_coll.engines.checkpoints.format import STATE_KEY
from lightning_coll.engines.checkpoints.identity import Run
from lightning_coll.engines.checkpoints.newest import MODEL_GROUPS, Found, Search, UnusableCheckpoint, saved_run
from lightning_coll.errors import CheckpointError
from lightning_coll.process.logs import get_logger
from lightning_coll.process.run_folder import hydra_folder
from lightning_coll.strategy import lightning_names as names
from lightning_coll.strategy.lightning_subclasses import CheckpointBase, own_last_files, saved_state

log = get_logger(__name__)


def take_request_for_last(trainer: Trainer, path: Any) -> bool:
    """Whether this run wants the last checkpoint. ``path`` is what Lightning has made of the user's argument."""
    given, ours = names.given_ckpt_path(), [saver for saver in _savers(trainer) if isinstance(saver, CheckpointBase)]
    is_implied = given is None and path in _exception_files(trainer)  # by OnExceptionCheckpoint
    asked = given == "last" or is_implied or any(saver.asked_for_last for saver in ours)
    for saver in ours:
        saver.resumed_last, saver.asked_for_last = asked, False
    return asked


def describe_run(trainer: Trainer, seed: int | None) -> Run:
    """Call it before a checkpoint is loaded, so that every start describes the same moment."""
    module, datamodule = trainer.lightning_module, trainer.datamodule  # type: ignore[attr-defined]
    source = names.given_training_data(trainer) if datamodule is None else datamodule
    if isinstance(source, LightningDataModule):
        data = {"class": type(source), **identity.kept_arguments(source)}
    else:
        data = identity.loader_settings(source)
    groups: dict[str, Any] = {"hparams": module.hparams, "model": identity.model_settings(module), "data": data}
    groups |= identity.launch_settings()
    if datamodule is not None:
        groups["data_hparams"] = datamodule.hparams
    if (given_seed := os.environ.get("PL_GLOBAL_SEED") if seed is None else seed) is not None:
        groups["seed"] = str(given_seed)
    classes = [kind for kind in type(module).__mro__ if kind is type(module) or kind not in LightningModule.__mro__]
    return identity.describe(classes, groups, _passing_words(trainer))


def find_last(
    trainer: Trainer, own: Run, read: Callable[[str], dict[str, Any]], labelled: bool, earlier: Run | None
) -> Found | None:
    """``earlier`` is the run in which this Trainer has fitted this very module, if any."""
    fitting = trainer.state.fn == TrainerFn.FITTING

    def read_candidate(path: str) -> dict[str, Any]:
        checkpoint = read(path)
        if fitting and not checkpoint.get("optimizer_states"):
            raise UnusableCheckpoint(f"{path} holds only weights.")
        if fitting and checkpoint.get(STATE_KEY, {}).get("partial"):
            raise UnusableCheckpoint(f"{path} was saved by one rank alone, without the sharded optimizer state.")
        return checkpoint

    def is_own(run: Run) -> bool:
        # With no dirpath, the job's earlier start would have refused a second experiment, so it has made only one.
        requeued = fitting and identity.was_requeued() and all(map(_logger_version, _savers(trainer)))
        return (requeued and own.is_requeue_of(run)) or (earlier is not None and earlier.id == run.id)

    groups = (*MODEL_GROUPS, "data", "seed", "command") if fitting else MODEL_GROUPS
    try:
        places = {path: Place.NAMED for path in _exception_files(trainer) if storage.exists(path)}
        for saver in _savers(trainer):
            places = _files_of(saver, trainer, own) | places
        found = Search(own, groups, read_candidate, labelled, is_own).newest(places)
    except OSError as error:
        raise CheckpointError(
            f'Rank 0 could not look for ckpt_path="last": {error}. This run may have progress there, so it does not '
            "start afresh. Try again when the storage is back, or give the checkpoint callback another dirpath."
        ) from error
    if found is None:
        searched = " or ".join(sorted({str(saver.dirpath) for saver in _savers(trainer)})) or "any callback's folder"
        report = log.info if fitting and not places else log.warning
        report('ckpt_path="last" found no checkpoint of this run in or beside %s, and loads none.', searched)
    return found


def keep_best_files(trainer: Trainer, checkpoint: dict[str, Any], path: str, own: Run, is_last: bool) -> None:
    """Lightning forgets the best scores if a callback's folder has changed. Prevent that where the run is the same."""
    saved = saved_run(checkpoint)
    is_same = bool(saved.classes) and not own.differences(saved, (*MODEL_GROUPS, "data"))
    for saver in _savers(trainer):
        folder, state = str(saver.dirpath), saved_state(saver, checkpoint)
        if not state or not {"dirpath", "best_k_models", "kth_best_model_path"} <= state.keys():
            continue
        # A new dirpath that does not hold the file is the user's way to branch off.
        is_no_branch = _logger_version(saver) or storage.is_within(storage.absolute(path), storage.absolute(folder))
        has_new_folder = state["dirpath"] != folder and is_no_branch and (is_same or is_last)
        if has_new_folder or (is_last and isinstance(saver, CheckpointBase)):
            state.update(folders.follow_files(state, folder, path, saver.mode))


def _savers(trainer: Trainer) -> list[ModelCheckpoint]:
    return [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, ModelCheckpoint)]


def _exception_files(trainer: Trainer) -> set[str]:
    return {one.ckpt_path for one in trainer.checkpoint_callbacks if isinstance(one, OnExceptionCheckpoint)}


def _logger_version(saver: ModelCheckpoint) -> LoggerVersion | None:
    return saver.logger_version if isinstance(saver, CheckpointBase) else None


def _passing_words(trainer: Trainer) -> set[str]:
    paths = [str(hydra_folder()), *(storage.absolute(str(saver.dirpath)) for saver in _savers(trainer))]
    words = {word for path in paths for word in folders.passing_words(path, identity.job_ids())}
    if trainer.logger is not None and LoggerVersion.TRACKED in map(_logger_version, _savers(trainer)):
        version = str(trainer.logger.version)
        words |= {version} if len(version) > 5 else set()  # a short one could stand in a setting by chance
    return words | identity.machine_words()


def _files_of(saver: ModelCheckpoint, trainer: Trainer, own: Run) -> dict[str, Place]:
    if isinstance(saver, CheckpointBase):
        return folders.find_candidates(str(saver.dirpath), saver.logger_version, saver.files_in, own)
    paths = own_last_files(saver, trainer)
    if paths is None:  # Lightning's own listing drops a URL's protocol, and hides errors
        listed = folders.list_files(str(saver.dirpath), saver.FILE_EXTENSION)
        paths = {path for path in listed if os.path.basename(path).startswith(saver.CHECKPOINT_NAME_LAST)}
    return dict.fromkeys(paths, Place.NAMED)
