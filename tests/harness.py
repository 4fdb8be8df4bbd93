"""Runs test code on real ranks: forked for speed, or as commands. Each launch has a deadline and leaves nothing."""

import contextlib
import faulthandler
import functools
import gc
import importlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import lightning.pytorch as pl
import torch

from lightning_coll import CollStrategy
from lightning_coll.comm.ports import ReservedPort

_backend = "gloo"
_world = 1


@dataclass
class Outcome:
    """How one rank ended."""

    code: int
    value: object
    output: str


def launch(function, world, *args, backend="gloo", timeout=180):
    """Call ``function(*args)`` on ``world`` forked ranks, as an outside launcher would; return each `Outcome`.

    No process group exists yet when the function starts.
    """
    start = launch_afresh if backend == "nccl" else fork_ranks
    return start(function, world, args, backend, timeout)


def launch_afresh(function, world, args, backend, timeout):
    """From a new interpreter that sees the GPUs. This one does not: CUDA cannot be used after it has been forked."""
    import cloudpickle  # the quick GPU check does without it

    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "job.pickle")
        file.write_bytes(cloudpickle.dumps((function, world, args, backend, timeout)))
        command = [sys.executable, "-c", "import tests.conftest, tests.harness as h; h.serve_launch()", file]
        result = run_command(with_gpus(command), timeout + 60, env={"PYTHONPATH": str(Path(__file__).parents[1])})
        assert result.returncode == 0, result.stdout
        return pickle.loads(file.read_bytes())


def serve_launch():
    file = Path(sys.argv[1])
    file.write_bytes(pickle.dumps(fork_ranks(*pickle.loads(file.read_bytes()))))


def with_gpus(command):
    """``command``, with the GPUs that conftest has hidden."""
    given = os.environ["TESTS_GIVEN_GPUS"]
    return ["env", *(["-u", "CUDA_VISIBLE_DEVICES"] if given == "all" else [f"CUDA_VISIBLE_DEVICES={given}"]), *command]


@functools.cache
def has_gpu():
    probe = [sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]
    return torch.version.cuda is not None and run_command(with_gpus(probe)).returncode == 0


def fork_ranks(function, world, args, backend, timeout):
    port = ReservedPort()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        pids = []
        for rank in range(world):
            pids.append(os.fork())
            if pids[-1] == 0:
                _be_rank(function, args, rank, world, port.number, backend, folder)
        codes = _reap(pids, timeout)
        outputs = [(folder / f"{rank}.out").read_text(errors="replace") for rank in range(world)]
        files = [folder / f"{rank}.pickle" for rank in range(world)]
        values = [pickle.loads(file.read_bytes()) if file.exists() else None for file in files]
    outcomes = [Outcome(*fields) for fields in zip(codes, values, outputs, strict=True)]
    assert None not in codes, f"still running after {timeout} s:\n{report(outcomes)}"
    return outcomes


def run_ranks(function, world, *args, **options):
    """As `launch`, but every rank must succeed; return their values."""
    outcomes = launch(function, world, *args, **options)
    assert not any(outcome.code for outcome in outcomes), report(outcomes)
    return [outcome.value for outcome in outcomes]


def script(module):
    """The newest torch has no ``torch.jit.script``."""
    return torch.jit.script(module) if hasattr(torch.jit, "script") else module


def current_backend():
    """Inside a rank: the backend that the launch asked for."""
    return _backend


def make_trainer(strategy=None, **options):
    """Inside a rank: a quiet Trainer over the launch's ranks. ``strategy`` is a dict of options or a strategy."""
    if strategy is None or isinstance(strategy, dict):
        strategy = CollStrategy(**{"process_group_backend": _backend, "pin_cpus": False, **(strategy or {})})
    devices = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    nodes = int(os.environ.get("WORLD_SIZE", _world)) // devices  # Lightning deletes it after a run
    defaults = {
        "accelerator": "cuda" if _backend == "nccl" else "cpu",
        "devices": devices,
        "num_nodes": nodes,
        "logger": False,
        "enable_checkpointing": any(isinstance(c, pl.callbacks.Checkpoint) for c in options.get("callbacks", [])),
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    return pl.Trainer(strategy=strategy, **{**defaults, **options})


def run_command(command, timeout=240, env=None, cwd=None):
    """Run a command, with this interpreter's scripts on PATH; stderr is merged into ``.stdout``."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, **(env or {})}
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            [str(word) for word in command],
            env=environment,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(timeout)
        code = process.returncode
        _kill_group(process.pid)
        process.wait()
        output.seek(0)
        text = output.read()
    assert code is not None, f"still running after {timeout} s:\n{text}"
    return subprocess.CompletedProcess(command, code, text)


def _be_rank(function, args, rank, world, port, backend, folder):
    global _backend, _world
    code = 1
    try:
        gc.freeze()  # a full collection would copy every page of the parent's heap
        os.setsid()
        descriptor = os.open(folder / f"{rank}.out", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
        sys.stdout = sys.stderr = open(descriptor, "w", buffering=1)  # noqa: SIM115
        faulthandler.enable(sys.stderr)  # or the stacks of a crash go to pytest's console, far from the report
        faulthandler.register(signal.SIGQUIT, file=sys.stderr)
        _backend, _world = backend, world
        os.environ.update(_rank_environment(rank, world, port, backend))
        if backend != "nccl":  # a CUDA build notes even a failed start of CUDA, and Lightning then refuses to fork
            torch.cuda._is_in_bad_fork = lambda: False
        strict = importlib.import_module("tests.strict_backend") if backend == "strict" else None
        value = function(*args)
        if strict:
            strict.check_finished()
        (folder / f"{rank}.pickle").write_bytes(pickle.dumps(value))
        code = 0
    except SystemExit as exit_request:
        code = exit_request.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(code if isinstance(code, int) else 1)


def _rank_environment(rank, world, port, backend):
    variables = {"RANK": rank, "WORLD_SIZE": world, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": world, "NODE_RANK": 0}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    if backend == "nccl" and torch.cuda.device_count() < world:
        # NCCL lets ranks share a GPU only if each looks like a host of its own.
        variables |= {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "NODE_RANK": rank, "NCCL_HOSTID": f"host-{rank}"}
        variables |= {"NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1, "NCCL_P2P_DISABLE": 1}
        variables |= {"NCCL_SHM_DISABLE": 1, "NCCL_NVLS_ENABLE": 0, "NCCL_MNNVL_ENABLE": 0}
    return {name: str(value) for name, value in variables.items()}


def _reap(pids, timeout):
    """Each rank's exit code, or None where it had to be killed."""
    codes = dict.fromkeys(pids)
    deadline = time.monotonic() + timeout
    try:
        while (running := [pid for pid in pids if codes[pid] is None]) and time.monotonic() < deadline:
            time.sleep(0.01)
            for pid in running:
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    codes[pid] = os.waitstatus_to_exitcode(status)
        for pid in running:
            os.kill(pid, signal.SIGQUIT)  # prints its stacks
            time.sleep(0.3)
    finally:
        for pid in pids:
            _kill_group(pid)
            if codes[pid] is None:
                os.waitpid(pid, 0)
    return list(codes.values())


def _kill_group(pid):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def report(outcomes):
    return "\n".join(f"--- rank {i} (exit {one.code}) ---\n{one.output[-5000:]}" for i, one in enumerate(outcomes))
