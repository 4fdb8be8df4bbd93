"""The ``lightning-coll`` command. Nothing here loads torch, so help and most mistakes come at once."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from importlib import import_module

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from lightning_coll.cli import command_line, config_files, mistakes, sweep
from lightning_coll.engines.hydra_jobs.environment import watch
from lightning_coll.engines.hydra_jobs.one_run import started_from_outside
from lightning_coll.errors import ConfigError
from lightning_coll.process.env_values import conceal

_FULL_ERROR = "HYDRA_FULL_ERROR"


def main() -> None:
    """Compose the config that the command line asks for, and train."""
    compose_and_call("run", "run")


def compose_and_call(module: str, function: str, *overrides: str) -> None:
    """Give the config to that function of ``cli``, as loaded for the config's Lightning package."""
    wants_tracebacks = os.environ.get(_FULL_ERROR) == "1"
    composed = False
    watch()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a sample or a path may hold what the locale does not

    def job(config: DictConfig) -> float | None:
        nonlocal composed
        composed = True
        os.environ[_FULL_ERROR] = "1" if wants_tracebacks else "0"
        sys.path += [path for path in module_folders if path not in sys.path]  # submitit calls this in a new process
        with mistakes.reported(wants_tracebacks):
            if HydraConfig.get().mode == RunMode.MULTIRUN and not started_from_outside():
                return sweep.run_in_subprocess()
            ours = OmegaConf.select(config, "lightning_package.coll", default="lightning_coll")
            return getattr(import_module(f"{ours}.cli.{module}"), function)(config)

    with mistakes.reported(wants_tracebacks):
        sys.argv[1:], folder = command_line.normalize([*sys.argv[1:], *overrides])
        config_files.search_first(folder)
        # Your modules are found next to the configs or in the working folder, whichever way the command was started.
        module_folders = [str(path) for path in (os.getcwd(), folder) if path]
        sys.path += [path for path in module_folders if path not in sys.path]
        os.environ[_FULL_ERROR] = "1"  # Hydra then leaves a failure to compose for us to explain
        try:
            with _printing_concealed() if "--resolve" in sys.argv else nullcontext():
                hydra.main("pkg://lightning_coll.conf", "config", version_base="1.3")(job)()
        except Exception as error:
            if composed or isinstance(error, ConfigError):
                raise
            raise ConfigError(mistakes.explain(error)) from error


@contextmanager
def _printing_concealed() -> Iterator[None]:
    text = io.StringIO()
    try:
        with redirect_stdout(text):
            yield
    finally:
        print(conceal(text.getvalue()), end="")
