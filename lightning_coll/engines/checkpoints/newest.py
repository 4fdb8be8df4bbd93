"""Picks the checkpoint that ``ckpt_path="last"`` means: the newest whole one of this run, and of no other."""

import os
import posixpath
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from lightning_coll.engines.checkpoints.archive import DamagedCheckpoint, MissingCheckpoint, read_label, run_of
from lightning_coll.engines.checkpoints.folders import Place
from lightning_coll.engines.checkpoints.identity import Run, describe, digest
from lightning_coll.errors import CheckpointError
from lightning_coll.process.logs import get_logger

log = get_logger(__name__)

MODEL_GROUPS = ("hparams", "model", "data_hparams")
"""The groups of settings that any script which builds the same model shares."""


class UnusableCheckpoint(CheckpointError):
    """The file is whole, but training cannot go on from it."""


_REFUSALS = (DamagedCheckpoint, MissingCheckpoint, UnusableCheckpoint)


class Found(NamedTuple):
    path: str
    checkpoint: dict[str, Any]
    run_id: str


class Search:
    """Sorts files into runs. A run is judged by its newest file, since its settings may have changed on the way.

    Args:
        own: The run that is starting.
        groups: The groups of settings that must be equal, unless the user has named the folder.
        read: Loads a file, or refuses it.
        labelled: Whether this run's files get a label. A plugin's do not, so they are loaded to learn their run.
        is_own: Whether a run is this one for other reasons, whatever settings differ.
    """

    def __init__(
        self,
        own: Run,
        groups: Collection[str],
        read: Callable[[str], dict[str, Any]],
        labelled: bool,
        is_own: Callable[[Run], bool],
    ) -> None:
        self._own, self._groups, self._read, self._labelled, self._is_own = own, groups, read, labelled, is_own
        self._refusals: dict[str, CheckpointError] = {}
        self._loaded: tuple[str, dict[str, Any]] | None = None

    def newest(self, places: Mapping[str, Place]) -> Found | None:
        """``None`` only if no file can be this run's."""
        labels = {path: read_label(path) for path in places}
        verdicts: dict[str, list[str] | None] = {}  # by run: what differs, or None if it is another model
        latest: dict[str, Run] = {}
        changed: list[tuple[str, Run]] = []
        strangers, doubts = [], []
        for path in sorted(places, key=lambda path: (labels[path].saved_at, os.path.islink(path), path), reverse=True):
            place, label = places[path], labels[path]
            if label.is_foreign and self._labelled and place in (Place.EARLIER, Place.UNSURE):
                continue  # from before the switch to this strategy, when no restart looked there either
            if (run := self._run_in(path, label.run, verdicts)) is None:
                continue
            if run.id not in verdicts:
                latest[run.id] = run
                groups = MODEL_GROUPS if place is Place.NAMED else self._groups
                verdicts[run.id] = self._own.differences(run, groups) if self._own.could_be(run) else None
            differences = verdicts[run.id]
            if differences is None:
                strangers += [(path, run)] * (place is Place.NAMED)
            elif place is Place.UNSURE:
                doubts += [(path, "its settings are the same, but the logger's version is not")] * (not differences)
            elif not differences and not (changed and not run.classes):
                if found := self._take(path, run):
                    return found
            elif place is Place.NAMED or self._is_own(latest[run.id]):
                changed.append((path, run))
            else:
                doubts.append((path, f"these differ: {_listed(differences)}"))
        for path, run in changed:
            if found := self._take(path, run):
                return found
        self._refuse_to_start_afresh(doubts, strangers)
        return None

    def _run_in(self, path: str, record: dict[str, Any] | None, judged: Collection[str]) -> Run | None:
        if run := _as_run(record):
            return run
        # Older and stock files name no run. Those in one folder count as one, known by its hyperparameters.
        folder_id = digest(posixpath.dirname(path), 16)
        if self._labelled and folder_id in judged:
            return Run(folder_id, [], {})
        if (checkpoint := self._load(path)) is None:
            return None
        return saved_run(checkpoint, folder_id)

    def _take(self, path: str, run: Run) -> Found | None:
        checkpoint = self._load(path)
        return None if checkpoint is None else Found(path, checkpoint, run.id)

    def _load(self, path: str) -> dict[str, Any] | None:
        if self._loaded is None or self._loaded[0] != path:
            self._loaded = None  # one at a time in memory
            try:
                self._loaded = path, self._read(path)
            except _REFUSALS as refusal:
                log.warning('ckpt_path="last" passes over a file. %s', refusal)
                self._refusals[path] = refusal.with_traceback(None)
                return None
        return self._loaded[1]

    def _refuse_to_start_afresh(self, doubts: list[tuple[str, str]], strangers: list[tuple[str, Run]]) -> None:
        if self._refusals:
            lines = "".join(f"  {refusal}\n" for refusal in self._refusals.values())
            raise CheckpointError(
                f'ckpt_path="last" found checkpoints, but none that can be used:\n{lines}'
                "To start afresh, move them away or give the checkpoint callback another dirpath."
            )
        for path, cause in doubts[:1]:
            raise CheckpointError(
                f'Rank 0 cannot tell whether ckpt_path="last" means {path}: {cause}. To go on from it, give '
                f"RankZeroCheckpoint dirpath={posixpath.dirname(path)!r}. For a new run, give it a new dirpath."
            )
        for path, run in strangers[:1]:
            raise CheckpointError(
                f'Rank 0 refuses ckpt_path="last": {path} does not fit this model, since it was saved by a '
                f"{run.classes[0]}, not a {self._own.classes[0]}. Give each run a dirpath of its own. If only the "
                "class's name has changed, pass that file as ckpt_path once."
            )


def saved_run(checkpoint: dict[str, Any], default_id: str = "") -> Run:
    """The run that wrote ``checkpoint``. One that names none is known by its hyperparameters."""
    hparams = {
        "hparams": checkpoint.get("hyper_parameters", {}),
        "data_hparams": checkpoint.get("datamodule_hyper_parameters", {}),
    }
    return _as_run(run_of(checkpoint)) or Run(default_id, [], describe((), hparams).settings)


def warn_of_changes(own: Run, checkpoint: dict[str, Any], path: str) -> None:
    if differences := own.differences(saved_run(checkpoint), MODEL_GROUPS):
        log.warning(
            "Going on from %s, though these have changed: %s. The optimizer keeps the checkpoint's settings, such as "
            "its learning rate.",
            path,
            _listed(differences),
        )


def _as_run(record: Any) -> Run | None:
    """A label has no checksum, and a later release may add to it."""
    try:
        return Run(record["id"], record["classes"], record["settings"])
    except (KeyError, TypeError):
        return None


def _listed(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
