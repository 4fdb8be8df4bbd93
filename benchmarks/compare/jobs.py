"""One contender's ranks: forked from this process, and driven over pipes."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # every optimizer imports it, which would cost each rank a second
from typing_extensions import Self

from benchmarks.compare.link import Link
from lightning_coll.comm.ports import ReservedPort

_PR_SET_PDEATHSIG = 1
_ANSWER_TIMEOUT_S = 900


class JobFailed(Exception):
    """A rank ended or fell silent; the message holds the end of each rank's output."""


class Job:
    """Runs ``function(pipe)`` on each rank, in an empty folder, as an outside launcher would. Leaving kills them."""

    def __init__(
        self, function: Callable[[Connection], None], world: int, device: str = "cpu", link: Link | None = None
    ) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="coll-bench-", ignore_cleanup_errors=True)
        self._pipes: list[Connection] = []
        self._processes = []
        self._port = ReservedPort()
        context = multiprocessing.get_context("fork")
        for rank in range(world):
            ours, theirs = context.Pipe()
            environment = _environment(rank, world, self._port.number, device, link)
            process = context.Process(target=self._be_rank, args=(function, theirs, rank, environment, link))
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    @property
    def folder(self) -> Path:
        return Path(self._folder.name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()  # in case it has no group of its own yet
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.join()
            pipe.close()
        self._processes, self._pipes = [], []
        self._folder.cleanup()

    def ask(self, request: object) -> list[Any]:
        """Send ``request`` to every rank and return their answers."""
        for pipe in self._pipes:
            with contextlib.suppress(ConnectionError):  # a dead rank is reported below
                pipe.send(request)
        return self.answers()

    def answers(self) -> list[Any]:
        """The next message of each rank."""
        answers: dict[Any, Any] = {}
        deadline = time.monotonic() + _ANSWER_TIMEOUT_S
        while pending := [pipe for pipe in self._pipes if pipe not in answers]:
            ready = wait(pending, deadline - time.monotonic())
            if not ready:
                raise self._failure(f"no answer in {_ANSWER_TIMEOUT_S} s")
            for pipe in ready:
                try:
                    answers[pipe] = pipe.recv()
                except (EOFError, ConnectionError):
                    raise self._failure(f"rank {self._pipes.index(pipe)} ended") from None
        return [answers[pipe] for pipe in self._pipes]

    def _failure(self, cause: str) -> JobFailed:
        logs = sorted(self.folder.glob("rank*.out"))
        tails = [f"--- {log.stem} ---\n{log.read_text(errors='replace')[-3000:]}" for log in logs]
        return JobFailed("\n".join([cause, *tails]))

    def _be_rank(
        self,
        function: Callable[[Connection], None],
        pipe: Connection,
        rank: int,
        environment: dict[str, str],
        link: Link | None,
    ) -> None:
        os.setsid()
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.chdir(self._folder.name)
        sys.stdout = sys.stderr = open(f"rank{rank}.out", "a", buffering=1)  # noqa: SIM115
        os.dup2(sys.stdout.fileno(), 1)
        os.dup2(sys.stdout.fileno(), 2)
        os.environ.update(environment)
        if link:
            link.enter(rank)
        function(pipe)


def _environment(rank: int, world: int, port: int, device: str, link: Link | None) -> dict[str, str]:
    variables: dict[str, object] = {"RANK": rank, "WORLD_SIZE": world, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    variables |= {"LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": world, "NODE_RANK": 0, "GLOO_SOCKET_IFNAME": "lo"}
    shares_gpu = device == "cuda" and torch.cuda.device_count() < world
    if link or shares_gpu:
        variables |= {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "NODE_RANK": rank}
    if shares_gpu:  # NCCL allows it only if each rank looks like a host of its own
        variables |= {"NCCL_HOSTID": f"host-{rank}", "NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "lo"}
        variables |= {"NCCL_IB_DISABLE": 1, "NCCL_P2P_DISABLE": 1, "NCCL_SHM_DISABLE": 1}
        variables |= {"NCCL_NVLS_ENABLE": 0, "NCCL_MNNVL_ENABLE": 0}
    return {name: str(value) for name, value in variables.items()}
