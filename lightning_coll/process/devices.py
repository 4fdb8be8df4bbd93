"""Binds this process to one device."""

from typing import Any

import torch
import torch.distributed as dist

from lightning_coll.errors import ConfigError
from lightning_coll.process.logs import get_logger
from lightning_coll.process.placement import joined
from lightning_coll.process.rank import get_local_rank

log = get_logger(__name__)

_ALIASES = {"gpu": "cuda", "ascend": "npu"}
_TARGETS = ("cpu", "cuda", "xpu", "npu")

_chosen: torch.device | None = None  # by the user, through set_device


def set_device(target: str | torch.device, index: int | None = None) -> torch.device:
    """Make one device this process's default, and return it. Call it before anything else touches a GPU.

    Args:
        target: ``"cpu"`` or ``"cuda"`` (also ``"gpu"``, ``"cuda:1"``, ``"xpu"``, ``"npu"``), in either case.
        index: Position among the visible devices. By default the local rank, or 0 where only one is visible.

    Raises:
        ConfigError: No such device exists, or another one is already in use. Nothing has changed in either case.
    """
    global _chosen
    try:
        device = _resolve(target, index)
    except ConfigError as error:
        call = f"set_device({target!r}{'' if index is None else f', {index!r}'})"
        raise ConfigError(f"Local rank {get_local_rank()}: {call}: {error}") from None
    _bind(device)
    _chosen = device
    return device


def bind_for_trainer(device: torch.device) -> None:
    """Bind the Trainer's device, and report what the script did on other GPUs before."""
    device = torch.device("cpu") if device.type == "cpu" else device
    if _chosen not in (None, device):
        raise ConfigError(
            f"Local rank {get_local_rank()}: set_device chose {_chosen}, but the Trainer gives this rank {device}. "
            "Make the Trainer's accelerator and devices agree with it, or remove the set_device call."
        )
    first = joined.device is None
    _bind(device)
    others = range(torch.cuda.device_count()) if first and device.type == "cuda" else ()
    if stray := [index for index in others if index != device.index and _has_context(index)]:
        log.warning(
            "This rank runs on %s but already has a CUDA context on %s, which takes memory there. To avoid it, call "
            "lightning_coll.set_device('cuda', %s) before the first CUDA call, and load files with map_location='cpu'.",
            device,
            ", ".join(f"cuda:{i}" for i in stray),
            device.index,
        )


def running_accelerators() -> list[Any]:
    """Those of ``torch.cuda``, ``torch.xpu`` and ``torch.npu`` that are in use. A forked loader worker has none."""
    # Not getattr: torch's own __getattr__ is slow to fail, and this runs several times a step.
    return [module for module in map(vars(torch).get, _TARGETS[1:]) if module and module.is_initialized()]


def pci_address(device: torch.device) -> str | None:
    """A GPU's name in sysfs. CUDA is asked, so any form of ``CUDA_VISIBLE_DEVICES`` is right."""
    if device.type != "cuda":
        return None
    gpu: Any = torch.cuda.get_device_properties(device)  # torch's stubs lack these fields
    return f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"


def describe(device: torch.device) -> str:
    """The device, with what tells it apart from other processes' ``cuda:0``."""
    if device.type != "cuda":
        return str(device)
    return f"{device} {torch.cuda.get_device_properties(device).name} {pci_address(device)}"


def _resolve(target: object, index: object) -> torch.device:
    kind, colon, suffix = str(target).strip().lower().partition(":")
    kind = _ALIASES.get(kind, kind)
    if kind not in _TARGETS or (colon and not suffix.isdecimal()):
        raise ConfigError(f"expected one of {', '.join(map(repr, _TARGETS))}, or a name such as 'cuda:1'.")
    if index is not None and (isinstance(index, bool) or not isinstance(index, int) or index < 0):
        raise ConfigError("the index must be an integer of at least 0.")
    if colon and index not in (None, int(suffix)):
        raise ConfigError("the two indices differ. Give only one.")
    device = _existing(kind, int(suffix) if colon else index)
    if joined.device is not None and device != joined.device and _in_use(joined.device):
        raise ConfigError(f"{joined.device} is already in use. Choose the device once, at the top of the script.")
    return device


def _existing(kind: str, index: int | None) -> torch.device:
    if kind == "cpu":
        if index not in (None, 0, get_local_rank()):
            raise ConfigError("there is one CPU device. Leave the index out; pin_cpus chooses cores.")
        return torch.device("cpu")
    count = getattr(torch, kind).device_count() if hasattr(torch, kind) else 0
    if count == 0:
        raise ConfigError(
            f"torch {torch.__version__} sees no {kind} device. Check its build and the driver, or use 'cpu'."
        )
    if index is None:
        index = get_local_rank() if count > 1 else 0
    if index >= count:
        raise ConfigError(f"index {index} is out of range: this process sees {kind}:0 to {kind}:{count - 1}.")
    return torch.device(kind, index)


def _in_use(device: torch.device) -> bool:
    if dist.is_initialized():
        return True
    return device.type != "cpu" and getattr(torch, device.type).max_memory_reserved(device) > 0


def _bind(device: torch.device) -> None:
    if device.type in _TARGETS and device.type != "cpu":
        getattr(torch, device.type).set_device(device)
    joined.device = device


def _has_context(index: int) -> bool:
    # torch has no public way to ask without creating the context.
    return hasattr(torch._C, "_cuda_hasPrimaryContext") and torch._C._cuda_hasPrimaryContext(index)
