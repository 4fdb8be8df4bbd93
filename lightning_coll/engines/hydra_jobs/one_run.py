"""Starts further processes in the running job, and gives an outside launcher's ranks one folder."""

import argparse
import json
import os
import sys
from dataclasses import asdict
from datetime import timedelta
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from lightning_coll.engines.hydra_jobs.clock import Clock, unpin
from lightning_coll.engines.preemption import submitit
from lightning_coll.errors import ConfigError
from lightning_coll.process.placement import read_placement

_VARIABLE = "LIGHTNING_COLL_HYDRA_JOB"
_FLAGS = (("--config-path", "-cp"), ("--config-name", "-cn"), ("--config-dir", "-cd"))


def config_flags(arguments: list[str]) -> tuple[dict[str, str], list[str]]:
    """Split a command line into the flags that say where the config is, by their long names, and the rest."""
    parser = argparse.ArgumentParser(add_help=False)
    for names in _FLAGS:
        parser.add_argument(*names, dest=names[0], metavar="VALUE")
    parser.add_argument("--cfg", "-c")  # or it would pass for an abbreviation of the others
    flags, rest = parser.parse_known_args(arguments)
    given = {name: value for name, value in vars(flags).items() if value is not None}
    return given, rest + (["--cfg", given.pop("cfg")] if "cfg" in given else [])


def handover(clock: Clock) -> tuple[list[str], dict[str, str]]:
    """The arguments and environment variables with which this app runs the current job, and no other, once more."""
    hydra: Any = HydraConfig.get()
    overrides: Any = OmegaConf.to_container(hydra.overrides)
    flags = _flags_of(hydra) if submitit.is_main_program() else config_flags(sys.argv[1:])[0]
    arguments = [f"{flag}={value}" for flag, value in flags.items()]
    arguments += [*overrides["task"], *overrides["hydra"], "hydra.mode=RUN", "hydra.output_subdir=null"]
    arguments.append(f"++hydra.callbacks.lightning_coll._target_={__name__}.{OneRun.__name__}")
    job = {key: hydra.job[key] for key in ("name", "id", "num") if key in hydra.job}
    return arguments, {_VARIABLE: json.dumps({"folder": hydra.runtime.output_dir, "job": job, "clock": asdict(clock)})}


def _flags_of(hydra: Any) -> dict[str, str]:
    flags = {"--config-name": hydra.job.config_name}
    for source in hydra.runtime.config_sources:
        if source.provider == "command-line":
            flags["--config-dir"] = source.path
    return flags


def started_from_outside() -> bool:
    """Whether a launcher such as torchrun, srun or mpirun has started all the ranks of this job."""
    placement = read_placement()
    if placement.launcher == "environment":
        return placement.exact and "LOCAL_RANK" in os.environ
    if placement.world_size == 1 and "LOCAL_RANK" not in os.environ:
        return False  # a lone task of srun or mpirun starts its own ranks
    return placement.launcher not in ("none", "lightning")


class OneRun(Callback):
    """A Hydra callback. It acts before Hydra names the job's folder, so no rank ever sees another one."""

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        if _VARIABLE not in os.environ:
            _rank0_clock().pin(config)
            return
        given = json.loads(os.environ.pop(_VARIABLE))
        Clock(**given["clock"]).pin(config)
        config.hydra.run.dir = given["folder"].replace("${", r"\${")
        config.hydra.job.merge_with(given["job"])

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        _rank0_clock().pin(config)
        str(config.hydra.sweep.dir)  # every job inherits what is resolved here
        unpin()

    def on_job_start(self, config: DictConfig, **kwargs: Any) -> None:
        if config.hydra.mode == RunMode.MULTIRUN:
            _rank0_clock().pin()

    def on_job_end(self, config: DictConfig, job_return: Any, **kwargs: Any) -> None:
        unpin()


def _rank0_clock() -> Clock:
    try:
        return _broadcast(Clock()) if started_from_outside() and read_placement().world_size > 1 else Clock()
    except ConfigError:  # Hydra would only warn; the strategy meets the same fault and raises
        return Clock()


def _broadcast(clock: Clock) -> Clock:
    # Not at the top, so that one process alone can compose its config without loading torch.
    import torch
    import torch.distributed as dist

    from lightning_coll.comm.startup import close_world, meeting_point, open_world

    if dist.is_initialized():  # the app's own group, perhaps on GPUs; the strategy reconciles the folders later
        return clock
    place = read_placement()
    open_world("gloo", place.rank, place.world_size, meeting_point(place), torch.device("cpu"), timedelta(minutes=30))
    try:
        clocks = [clock] * place.world_size
        dist.all_gather_object(clocks, clock)
        return clocks[0]
    finally:
        close_world()
