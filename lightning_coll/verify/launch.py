"""Forks the processes of one run, and ends them all as soon as one fails or all stand still."""

import ctypes
import faulthandler
import gc
import os
import pickle
import signal
import sys
import sysconfig
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NoReturn

from torch.distributed import DistError

from lightning_coll.errors import CollError, ConfigError

_PR_SET_CHILD_SUBREAPER = 36
_ECHO_S = 10
"""How long to wait for the error that has caused another."""
_replaced_streams: list[Any] = []


class CallerLeft(BaseException):
    """It was interrupted or killed."""


@dataclass
class Failure(Exception):
    """Why a run did not finish."""

    summary: str
    details: str = ""
    is_hang: bool = False
    is_refusal: bool = False
    """A ``ConfigError`` or Lightning's like, whose ``summary`` says all."""
    has_started: bool = True
    """Whether the module and the Trainer were built."""
    is_echo: bool = False
    """Whether it may only follow from another rank's failure."""
    rank: int = 0


class Link:
    """What a forked process tells the supervisor."""

    def __init__(self, folder: Path, index: int) -> None:
        self.index, self.has_started = index, False
        self.beat, self.output, self.stacks, self.error, self.value = (
            folder / f"{index}.{kind}" for kind in ("beat", "output", "stacks", "error", "value")
        )

    def note_progress(self) -> None:
        self.beat.touch()

    def fail(self, error: BaseException) -> None:
        """Tell of it at once, before the other ranks fail for this one's sake."""
        if self.error.exists():
            return
        is_refusal = isinstance(error, ConfigError) or type(error).__name__ == "MisconfigurationException"
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if _is_users(frame.filename)] or frames[-3:]
        summary = str(error) if is_refusal else f"{type(error).__name__}: {error}"
        is_echo = isinstance(error, SystemExit | CollError | DistError) or "gloo" in summary.lower()
        flags = {"is_refusal": is_refusal, "has_started": self.has_started, "is_echo": is_echo and not is_refusal}
        _write(self.error, {"summary": summary, "details": "".join(traceback.format_list(own)), **flags})


class Launcher:
    """``lifeline`` becomes readable when the caller gives up. A run hangs if nothing moves for ``stall_s``."""

    def __init__(self, folder: Path, lifeline: int, stall_s: float) -> None:
        self.folder, self._lifeline, self.stall_s = folder, lifeline, stall_s
        self._runs = 0

    def run(self, works: Sequence[Callable[[Link], Any]]) -> list[Any]:
        """Each work's value, from a process of its own. Raises `Failure`."""
        self._runs += 1
        (folder := self.folder / f"run{self._runs}").mkdir()
        links = [Link(folder, index) for index in range(len(works))]
        try:
            pids = {os.fork() or self._work(work, link): link for work, link in zip(works, links, strict=True)}
            self._wait(pids)
        finally:
            end_descendants()
        return [pickle.loads(link.value.read_bytes()) for link in links]

    def _work(self, work: Callable[[Link], Any], link: Link) -> NoReturn:
        try:
            gc.freeze()
            os.close(self._lifeline)
            redirect_output(link.output)
            faulthandler.enable()
            faulthandler.register(signal.SIGQUIT, stacks := link.stacks.open("w"), all_threads=False)
            with stacks:
                _write(link.value, work(link))
                while True:  # until all have finished, since the others would take an exit for a failure
                    signal.pause()
        except BaseException as error:
            link.fail(error)
        finally:
            os._exit(1)

    def _wait(self, pids: dict[int, Link]) -> None:
        beats: list[int] = []
        moved_at = time.monotonic()
        failures: dict[int, Failure] = {}
        while running := {pid: link for pid, link in pids.items() if pid not in failures and not link.value.exists()}:
            if wait([self._lifeline], 0.02):
                raise CallerLeft
            for pid, link in running.items():
                if failure := _failure_of(pid, link):
                    if not failure.is_echo:
                        raise failure
                    failures[pid], moved_at = failure, time.monotonic()
            if beats != (beats := [link.beat.stat().st_mtime_ns for link in pids.values() if link.beat.exists()]):
                moved_at = time.monotonic()
            elif failures and time.monotonic() - moved_at > _ECHO_S:
                break
            elif not failures and time.monotonic() - moved_at > self.stall_s:
                raise Failure(f"nothing moved for {self.stall_s:g} s", _places(running), is_hang=True)
        if failures:  # our own errors say more than the exits that they cause
            raise min(failures.values(), key=lambda failure: failure.summary.startswith("SystemExit"))


def _failure_of(pid: int, link: Link) -> Failure | None:
    has_ended, status = os.waitpid(pid, os.WNOHANG)
    if link.error.exists():
        failure = Failure(**pickle.loads(link.error.read_bytes()), rank=link.index)
        if not failure.summary.startswith("SystemExit"):
            return failure
    elif has_ended:
        code = os.waitstatus_to_exitcode(status)
        how = f"was ended by {signal.strsignal(-code)!r}" if code < 0 else f"exited with code {code}"
        failure = Failure(f"the process {how}", is_echo=code > 0, rank=link.index)
    else:
        return None
    failure.details = link.output.read_text(errors="replace")[-1500:] if link.output.exists() else ""
    return failure


def _places(running: dict[int, Link]) -> str:
    """Where each process stands, in the user's code if it is in any."""
    for pid in running:
        os.kill(pid, signal.SIGQUIT)
    deadline = time.monotonic() + 3
    while time.monotonic() < deadline and not all(_stack(link) for link in running.values()):
        time.sleep(0.05)
    time.sleep(0.1)
    places = []
    for link in running.values():
        frames = _stack(link)
        own = [frame for frame in frames if _is_users(frame.split('"')[1])]
        places.append(f"Rank {link.index}: " + (own[0] if own else "waits outside your code"))
    return "\n".join(places)


def _stack(link: Link) -> list[str]:
    lines = link.stacks.read_text().splitlines() if link.stacks.exists() else []
    return [line.strip() for line in lines if line.startswith('  File "') and line.count('"') > 1]


def _is_users(file: str) -> bool:
    libraries = Path(__file__).parents[1], Path(sysconfig.get_path("stdlib"))
    return "-packages/" not in file and "<frozen" not in file and not any(map(Path(file).is_relative_to, libraries))


def _write(file: Path, value: object) -> None:
    draft = file.with_name(f"{file.name}.draft")
    draft.write_bytes(pickle.dumps(value))
    draft.rename(file)


def redirect_output(file: Path) -> None:
    _replaced_streams.extend([sys.stdout, sys.stderr])  # if collected, they would write what the caller has buffered
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    descriptor = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.stdout = sys.stderr = open(descriptor, "w", buffering=1, errors="backslashreplace")  # noqa: SIM115


def adopt_orphans() -> None:
    """Loader workers, and whatever else a run starts, become this process's children when their parent dies."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def end_descendants() -> None:
    while children := _children():
        for pid in children:
            os.kill(pid, signal.SIGKILL)
        for pid in children:
            os.waitpid(pid, 0)


def _children() -> list[int]:
    found, own = [], os.getpid()
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError, IndexError):
            if int(Path("/proc", name, "stat").read_bytes().rpartition(b") ")[2].split()[1]) == own:
                found.append(int(name))
    return found
