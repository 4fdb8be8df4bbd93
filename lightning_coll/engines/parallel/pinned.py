"""Copies that leave the device without making the host wait for each one."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


def to_pinned(tree: Any) -> Any:
    """As ``replicas.to_host``, with one wait for each device. torch pins the copies, and reuses their memory later."""
    copy = tree_map_only(Tensor, lambda tensor: tensor.detach().to("cpu", non_blocking=True, copy=True), tree)
    for device in {leaf.device for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and not leaf.is_cpu}:
        # Not the whole device: another stream may hold an average in flight.
        module = torch.get_device_module(device)
        (module.current_stream(device) if hasattr(module, "current_stream") else module).synchronize()
    return copy
