"""Moves the work out of the caller's process, into one that ends all that it has started, whatever ends the caller."""

import faulthandler
import gc
import logging
import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from lightning_coll.errors import CollError, ConfigError
from lightning_coll.process.placement import LAYOUT_VARIABLE
from lightning_coll.verify.launch import CallerLeft, Launcher, adopt_orphans, end_descendants, redirect_output
from lightning_coll.verify.report import Report

_INSIDE = "LIGHTNING_COLL_VERIFYING"
_PACKAGES = {"lightning.pytorch": "lightning_coll", "pytorch_lightning": "lightning_coll.pytorch_lightning"}
_OF_LAUNCHERS = (
    *(
        "RANK",
        "LOCAL_RANK",
        "NODE_RANK",
        "GROUP_",
        "ROLE_",
        "WORLD_SIZE",
        "LOCAL_WORLD_SIZE",
        "MASTER_",
        "JSM_",
        "LSB_",
    ),
    *(
        "TORCHELASTIC_",
        "SLURM_",
        "SUBMITIT_",
        "OMPI_",
        "PMI_",
        "PMIX_",
        "MV2_",
        "MPI",
        "PALS_",
        "ALPS_",
        LAYOUT_VARIABLE,
    ),
)
_CLEAN_UP_S = 5
_inherited_groups: list[object] = []
"""Freeing one of the caller's would wait for threads that were not forked."""
_SERVE = "import sys; sys.path[:] = sys.argv[3:]; from lightning_coll.verify.supervisor import serve_afresh as s; s()"


def supervise(build: Callable[[], Any], devices: int, options: dict[str, Any], stall_s: float) -> Report:
    if _INSIDE in os.environ:
        raise CollError(
            "verify was called again inside its own run, by build() or by a script that is imported once more. "
            "Put the call under `if __name__ == '__main__':`."
        )
    folder = Path(tempfile.mkdtemp(prefix="verify-"))
    lifeline, callers_end = multiprocessing.Pipe()  # either side sees the other go
    settings = devices, stall_s, [name for name in _PACKAGES if name in sys.modules]
    wait: Callable[[], object] | None = None
    try:
        if _may_fork():
            serve = partial(_serve_forked, callers_end, folder, lifeline.fileno(), lambda: (build, options), *settings)
            pid = _fork_from_new_thread(serve)
            wait = partial(os.waitpid, pid, 0)
        else:
            (folder / "job").write_bytes(pickle.dumps((_pickled(build, options), settings)))
            process = _start_interpreter(folder, lifeline.fileno())
            pid, wait = process.pid, process.wait
        lifeline.close()
        callers_end.poll(None)
        return _read_outcome(folder)
    finally:
        if wait is not None:
            with suppress(OSError):
                callers_end.send_bytes(b"end")
            callers_end.poll(_CLEAN_UP_S)
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
            with suppress(ChildProcessError):  # the caller may ignore SIGCHLD
                wait()
        lifeline.close()
        callers_end.close()
        shutil.rmtree(folder, ignore_errors=True)


def _read_outcome(folder: Path) -> Report:
    if not (folder / "outcome").exists():
        output = "".join(file.read_text(errors="replace")[-2000:] for file in folder.glob("output"))
        raise CollError(f"The process that runs the checks died, perhaps for want of memory.\n{output}")
    outcome = pickle.loads((folder / "outcome").read_bytes())
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


# A fork takes any `build` as it is. But neither CUDA nor autograd's threads for a GPU outlive one, and a backward
# pass on the CPU starts both without a trace.


def _may_fork() -> bool:
    return not torch.cuda.is_initialized() and not torch.cuda.device_count()


def _fork_from_new_thread(serve: Callable[[], NoReturn]) -> int:
    """OpenMP's pool belongs to a thread, and a fork of that thread waits for it for ever. So do modes like no_grad."""

    def fork() -> int:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            pid = os.fork()
        return pid or serve()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(fork).result()


def _serve_forked(callers_end: Any, *arguments: Any) -> NoReturn:
    try:
        gc.freeze()  # the finalizers of the caller's garbage are the caller's to run
        callers_end.close()
        os.setsid()
        threading.current_thread().name = "MainThread"
        signal.set_wakeup_fd(-1)
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)) or number == signal.SIGCHLD:
                signal.signal(number, signal.SIG_DFL)
        for logger in (logging.root, *logging.root.manager.loggerDict.values()):
            getattr(logger, "handlers", []).clear()
        vars(torch.cuda)["_is_in_bad_fork"] = lambda: False  # a CUDA build notes even a vain look for GPUs
        _serve(*arguments)
    finally:
        os._exit(0)


def _start_interpreter(folder: Path, lifeline: int) -> subprocess.Popen:
    with (folder / "output").open("ab") as output:
        return subprocess.Popen(
            [sys.executable, "-c", _SERVE, folder, str(lifeline), *map(str, sys.path)],
            env={name: value for name, value in os.environ.items() if not name.startswith(_OF_LAUNCHERS)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[lifeline],
            start_new_session=True,
        )


def _pickled(build: Callable[[], Any], options: dict[str, Any]) -> bytes:
    """What a new interpreter cannot import, as a script or a test file, goes by value."""
    import cloudpickle

    registered = cloudpickle.list_registry_pickle_by_value()
    by_value = [module for name, module in list(sys.modules.items()) if name not in registered and _is_lost(name)]
    try:
        for module in by_value:
            cloudpickle.register_pickle_by_value(module)
        flags = torch.get_default_dtype(), torch.backends.cuda.matmul.fp32_precision == "tf32"
        return cloudpickle.dumps((build, options, flags))
    except Exception as error:
        raise ConfigError(
            f"On a machine with GPUs, verify sends build and the options to a new interpreter, and they cannot be "
            f"pickled: {error}. Create that object inside build()."
        ) from error
    finally:
        for module in by_value:
            with suppress(ValueError):
                cloudpickle.unregister_pickle_by_value(module)


def _is_lost(name: str) -> bool:
    module = sys.modules.get(name)
    spec = getattr(module, "__dict__", {}).get("__spec__")
    if spec is None or spec.name != name or not str(spec.origin).endswith(".py") or "-packages" in spec.origin:
        return False
    top = name.partition(".")[0]
    if top in sys.stdlib_module_names or top in ("lightning_coll", "torch"):
        return False
    return not any(finder.find_spec(top, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))


def _unpickled(job: bytes) -> tuple[Callable[[], Any], dict[str, Any]]:
    """Each run does it for itself, since it may start CUDA."""
    build, options, (dtype, uses_tf32) = pickle.loads(job)
    torch.set_default_dtype(dtype)
    torch.set_float32_matmul_precision("high" if uses_tf32 else "highest")
    return build, options


def serve_afresh() -> NoReturn:
    folder, lifeline = Path(sys.argv[1]), int(sys.argv[2])
    del sys.argv[1:]
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    job, settings = pickle.loads((folder / "job").read_bytes())
    _serve(folder, lifeline, partial(_unpickled, job), *settings)
    os._exit(0)


def _serve(folder: Path, lifeline: int, load: Any, devices: int, stall_s: float, packages: list[str]) -> None:
    outcome: Report | Exception
    try:
        redirect_output(folder / "output")
        faulthandler.enable()
        adopt_orphans()
        _prepare_for_forks(folder, packages)
        from lightning_coll.verify.checks import run_checks

        outcome = run_checks(Launcher(folder, lifeline, stall_s), load, devices)
    except CallerLeft:
        end_descendants()
        return shutil.rmtree(folder, ignore_errors=True)
    except CollError as error:
        outcome = error
    except Exception:
        outcome = CollError(f"verify itself has failed:\n{traceback.format_exc()}")
    end_descendants()
    (folder / "outcome").write_bytes(pickle.dumps(outcome))


def _prepare_for_forks(folder: Path, packages: list[str]) -> None:
    """Be no rank of the caller's job, keep all files in ``folder``, and import once what every run needs."""
    for name in [name for name in os.environ if name.startswith(_OF_LAUNCHERS)]:
        del os.environ[name]
    os.environ[_INSIDE] = "1"
    os.environ["TMPDIR"] = tempfile.tempdir = str(folder)
    sys.dont_write_bytecode = True
    warnings.simplefilter("default")
    multiprocessing.set_start_method("fork", force=True)  # any other would run the script again, for loader workers
    import_module("torch._dynamo")
    if dist.is_initialized():
        _inherited_groups.extend(dist.distributed_c10d._world.pg_map)
        import_module("lightning_coll.comm.startup").close_world()
    for package in packages:
        import_module(f"{_PACKAGES[package]}.strategy.coll_strategy")
