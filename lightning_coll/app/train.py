"""The ``lightning-coll`` command. Nothing here loads torch, so help and most mistakes come at once."""

import io
import os
import sys
from importlib import import_module

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from lightning_coll.app import command_line, config_files, mistakes, sweep
from lightning_coll.engines.hydra_jobs.one_run import started_from_outside
from lightning_coll.errors import ConfigError

_FULL_ERROR = "HYDRA_FULL_ERROR"


def main() -> None:
    """Compose the config that the command line asks for, and train."""
    wants_tracebacks = os.environ.get(_FULL_ERROR) == "1"
    composed = False
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a sample or a path may hold what the locale does not

    def job(config: DictConfig) -> float | None:
        nonlocal composed
        composed = True
        os.environ[_FULL_ERROR] = "1" if wants_tracebacks else "0"
        with mistakes.reported(wants_tracebacks):
            if HydraConfig.get().mode == RunMode.MULTIRUN and not started_from_outside():
                return sweep.run_apart()
            return import_module("lightning_coll.app.run").run(config)

    with mistakes.reported(wants_tracebacks):
        sys.argv[1:], folder = command_line.tidied(sys.argv[1:])
        config_files.search_first(folder)
        # Your modules are found next to the configs or in the working folder, whichever way the command was started.
        sys.path += [str(path) for path in (os.getcwd(), folder) if path and str(path) not in sys.path]
        os.environ[_FULL_ERROR] = "1"  # Hydra then leaves a failure to compose for us to explain
        try:
            hydra.main("pkg://lightning_coll.conf", "config", version_base="1.3")(job)()
        except Exception as error:
            if composed or isinstance(error, ConfigError):
                raise
            raise ConfigError(mistakes.explain(error)) from error
