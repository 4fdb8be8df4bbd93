"""The doctor's facts about each rank, and where the ranks differ."""

import os
import platform
from importlib import metadata
from typing import Any

import torch

from lightning_coll import collectives, ranks
from lightning_coll.local.affinity import allowed_cpus, format_cpus
from lightning_coll.local.devices import describe

# Those that steer communication or numerics. A launcher's own variables differ by design, and fill the rank table.
_PREFIXES = (
    *("MASTER_", "NCCL_", "TORCH_NCCL_", "TORCH_DISTRIBUTED_", "GLOO_", "HCCL_", "FI_", "UCX_", "OMP_", "MKL_"),
    *("CUBLAS_", "CUDA_DEVICE_", "CUDA_LAUNCH_", "NVIDIA_TF32_", "PYTORCH_ALLOC_", "PYTORCH_CUDA_ALLOC_"),
)


def gather() -> dict[str, Any]:
    """Every rank's facts under "ranks", and each setting that is not the same everywhere under "differences"."""
    everyone = collectives.all_gather_object(_own_facts())
    return {"ranks": everyone, "differences": _differences(everyone, "versions") | _differences(everyone, "variables")}


def _own_facts() -> dict[str, Any]:
    device = ranks.get_device()
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    versions |= {package: _installed(package) for package in ("lightning", "lightning-coll", "numpy")}
    if device.type == "cuda":
        versions |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
        versions |= {"nccl": ".".join(map(str, torch.cuda.nccl.version())), "gpu": torch.cuda.get_device_name(device)}
    relevant = sorted(name for name in os.environ if name.startswith(_PREFIXES))
    return {
        "rank": ranks.get_global_rank(),
        "host": collectives.get_processor_name(),
        "local_rank": ranks.get_local_rank(),
        "ranks_on_host": collectives.groups.host.size,
        "pid": os.getpid(),
        "device": describe(device),
        "visible_devices": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "cpus": format_cpus(allowed_cpus()),
        "threads": torch.get_num_threads(),
        "versions": versions,
        "variables": {name: os.environ[name] for name in relevant},
    }


def _differences(everyone: list[dict[str, Any]], section: str) -> dict[str, list[dict[str, Any]]]:
    found = {}
    for name in sorted({name for facts in everyone for name in facts[section]}):
        holders: dict[str | None, list[int]] = {}
        for facts in everyone:
            holders.setdefault(facts[section].get(name), []).append(facts["rank"])
        if len(holders) > 1:
            found[name] = [{"value": value, "ranks": members} for value, members in holders.items()]
    return found


def _installed(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
