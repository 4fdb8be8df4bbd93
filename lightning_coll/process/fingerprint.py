"""What decides the bits of a result besides code and data: versions, hardware and flags."""

import os
import platform
import sys
from collections.abc import Mapping
from functools import cache
from importlib.metadata import PackageNotFoundError, version

import torch

from lightning_coll.process.determinism import current_mode

Fingerprint = dict[str, str]


def take_fingerprint(device: torch.device) -> Fingerprint:
    """Describe this process. Nothing in it depends on the rank or the world size, unless the thread count does."""
    found: dict[str, object] = {
        "python": ".".join(platform.python_version_tuple()[:2]),
        "torch": torch.__version__,
        "lightning": _lightning_version(),
        **{package: installed_version(package) or "unknown" for package in ("lightning-coll", "numpy")},
        "device": device.type,
        "CPU instructions": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "threads": torch.get_num_threads(),
        "deterministic algorithms": bool(current_mode()),
    }
    # The per-backend attributes stay readable whichever of torch's two sets of setters was used; the old getters don't.
    if device.type == "cpu":
        found["CPU"] = _cpu_model()
        found["float32 matmul"] = _precision(torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
    elif device.type == "cuda":
        found |= _cuda(device)
    return {name: str(value) for name, value in found.items()}


def differences(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """``name: old -> new`` for each entry that both have and that differs."""
    return [f"{name}: {value} -> {new[name]}" for name, value in old.items() if new.get(name, value) != value]


def _cuda(device: torch.device) -> dict[str, object]:
    gpu = torch.cuda.get_device_properties(device)
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    return {
        "GPU": f"{gpu.name} ({gpu.multi_processor_count} SMs)",
        "CUDA": torch.version.cuda or torch.version.hip,
        "cuDNN": _cudnn_version(),
        "NCCL": torch.cuda.nccl.version() if torch.distributed.is_nccl_available() else None,
        "float32 matmul": _precision(matmul),
        "float32 convolution": _precision(cudnn.conv),  # type: ignore[attr-defined]
        "fp16 reduced-precision reduction": matmul.allow_fp16_reduced_precision_reduction,
        "bf16 reduced-precision reduction": matmul.allow_bf16_reduced_precision_reduction,
        "cudnn.benchmark": cudnn.benchmark,
        **{name: os.environ.get(name, "unset") for name in ("CUBLAS_WORKSPACE_CONFIG", "NCCL_ALGO")},
    }


def _cudnn_version() -> object:
    try:
        return torch.backends.cudnn.version()
    except RuntimeError:  # it does not suit this torch or this GPU, which only matters to models that use it
        return "unusable"


def _precision(operation: object) -> str:
    value = getattr(operation, "fp32_precision", "none")
    return "ieee" if value == "none" else value


@cache
def installed_version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _cpu_model() -> str:
    # Maths libraries pick kernels and block sizes by vendor and cache size, not only by instruction set.
    try:
        with open("/proc/cpuinfo") as lines:
            return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "unknown")
    except OSError:
        return platform.processor() or "unknown"


def _lightning_version() -> str:
    """Of the packages in use, under one key: a run may resume in the other."""
    used = [name for name in ("lightning", "pytorch_lightning", "lightning_fabric") if name in sys.modules]
    versions = {str(getattr(sys.modules[name], "__version__", "unknown")) for name in used}
    return " and ".join(sorted(versions)) or installed_version("lightning") or "unknown"
