"""Where the earlier starts of a run may have left checkpoints."""

import posixpath
import re
from collections.abc import Callable, Collection
from enum import Enum, auto
from typing import Any

from lightning_coll.engines.checkpoints.archive import read_label
from lightning_coll.engines.checkpoints.identity import Run, job_ids, was_requeued
from lightning_coll.engines.checkpoints.storage import absolute, exists, is_within, list_folder

_START_TIME = re.compile(
    r"(?<!\d)20\d\d[-_.]?[01]\d[-_.]?[0-3]\d[-_T/ .]?[0-2]\d[-_:.]?[0-5]\d([-_:.]?[0-5]\d(\.\d{6})?)?(?!\d)"
)


class LoggerVersion(Enum):
    """Where the logger's version comes from, which is part of the folder of a callback with no ``dirpath``."""

    ABSENT = auto()
    NUMBERED = auto()
    """The logger counts its starts, or takes the job's id."""
    TRACKED = auto()
    """A tracking service gives each start an id."""
    GIVEN = auto()


class Place(Enum):
    """What a file's folder says about whose it is."""

    NAMED = auto()
    """The user has named the folder for this run."""
    SHARED = auto()
    """It is this start's folder, and that of every other experiment."""
    EARLIER = auto()
    """It is that of an earlier start, of this experiment or another."""
    UNSURE = auto()
    """Its name differs from this start's, either by chance or because the user keeps two runs apart."""


def find_candidates(
    folder: str, version: LoggerVersion | None, files_in: Callable[[str], list[str]], own: Run
) -> dict[str, Place]:
    """The files in and beside ``folder`` that may be this run's. With no ``version``, the user has named the folder."""
    files = files_in(folder)
    folder = absolute(folder).rstrip("/")
    words = passing_words(folder, job_ids())
    if version is None and not files and was_requeued():  # the job has built a dirpath from the time, as Hydra does
        runs = {path: read_label(path).run or {} for one in _folders_like(folder, words) for path in files_in(one)}
        job = own.settings["job"]
        return {path: Place.EARLIER for path, run in runs.items() if run.get("settings", {}).get("job") == job}
    if version is None or (version in (LoggerVersion.GIVEN, LoggerVersion.TRACKED) and files):
        return dict.fromkeys(files, Place.NAMED)
    likes = set(_folders_like(folder, words))
    places: dict[str, Place] = {}
    for other in _folders_like(folder, words, any_version=version is not LoggerVersion.ABSENT):
        is_numbered = version is LoggerVersion.NUMBERED and re.search(r"/version_\d+/[^/]*$", other)
        if other == folder:
            place = Place.SHARED
        elif other in likes or version is LoggerVersion.TRACKED or is_numbered:
            place = Place.EARLIER
        elif version is LoggerVersion.GIVEN:
            place = Place.UNSURE
        else:
            continue
        places |= dict.fromkeys(files_in(other), place)
    return places


def follow_files(state: dict[str, Any], folder: str, source: str, mode: str) -> dict[str, Any]:
    """A ``ModelCheckpoint``'s ``state``, read from the file ``source``, as of ``folder``. Lost files are dropped."""

    def find(path: str) -> str:
        old = str(state["dirpath"])
        places = [path] if path else []
        if is_within(path, old):
            name = path.removeprefix(old).lstrip("/")
            places = [posixpath.join(folder, name), path, posixpath.join(posixpath.dirname(source), name)]
        return next(filter(exists, places), "")

    last = find(state.get("last_model_path", ""))
    state = state | {
        "dirpath": folder,
        "last_model_path": last if is_within(last, folder) else "",
        "best_model_path": find(state["best_model_path"]),
        "kth_best_model_path": find(state["kth_best_model_path"]),
        "best_k_models": {found: score for path, score in state["best_k_models"].items() if (found := find(path))},
    }
    if state["monitor"] is not None:
        scores = state["best_k_models"]
        ranked = sorted(scores, key=scores.get, reverse=mode == "max") or [""]
        state |= {"best_model_path": ranked[0], "best_model_score": scores.get(ranked[0])}
    return state


def list_files(folder: str, extension: str, depth: int = 1) -> list[str]:
    """Files and links with this extension, down to ``depth`` levels. Hidden ones are other code's scratch files."""
    paths = []
    for name, is_folder in list_folder(folder).items():
        if name.startswith("."):
            continue
        if is_folder and depth > 1:
            paths += list_files(posixpath.join(folder, name), extension, depth - 1)
        if name.endswith(extension):  # a plugin's checkpoint may be a folder
            paths.append(posixpath.join(folder, name))
    return paths


def passing_words(folder: str, ids: Collection[str]) -> list[str]:
    """The parts of the path that the next start will not share: a date with a time of day, and the job's id."""
    words = [match[0] for match in _START_TIME.finditer(folder)]
    return words + [word for word in ids if re.search(rf"(?<![^\W_]){re.escape(word)}(?![^\W_])", folder)]


def _folders_like(folder: str, words: Collection[str], any_version: bool = False) -> list[str]:
    """``folder``, and those with other digits in place of ``words``. ``any_version`` frees its parent's name."""
    shape = folder.rstrip("/")
    for word in words:
        shape = re.sub(rf"(?<!\d){re.escape(word)}(?!\d)", re.sub(r"\d+", "\0", word), shape)
    first, *names = shape.split("/")
    found = [first]
    for left, name in zip(range(len(names), 0, -1), names, strict=True):
        is_version = any_version and left == 2
        if is_version or "\0" in name:
            pattern = re.compile(".*" if is_version else r"\d+".join(map(re.escape, name.split("\0"))))
            listed = [(path, entry) for path in found for entry in list_folder(f"{path}/").items()]
            found = [f"{path}/{one}" for path, (one, is_folder) in listed if is_folder and pattern.fullmatch(one)]
        else:
            found = [f"{path}/{name}" for path in found]
    return sorted({folder.rstrip("/"), *found})
