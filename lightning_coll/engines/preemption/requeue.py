"""Asks Slurm to run this job again."""

import os
import subprocess

from lightning_coll.process.logs import get_logger

log = get_logger(__name__)

_TIMEOUT_S = 60


def requeue_job() -> None:
    """A failure is only logged: the checkpoint is safe, and the job is stopping either way."""
    job = os.environ.get("SLURM_JOB_ID", "")
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        subprocess.run(["scontrol", "requeue", job], check=True, timeout=_TIMEOUT_S)
    except (OSError, subprocess.SubprocessError) as error:
        log.error("Could not requeue Slurm job %s: %s. Submit it again to resume.", job, error)
    else:
        log.warning("Requeued Slurm job %s.", job)
