"""All that differs between the releases of torch and torchmetrics that we run on."""

from typing import Any

import torch
import torch.distributed as dist

# torch 2.13 renamed both and deprecated the old names.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
# TorchScript is being removed piece by piece.
SCRIPT_MODULE: Any = getattr(getattr(torch, "jit", None), "ScriptModule", ())


def metric_state(metric: Any) -> dict[str, Any]:
    """``Metric.metric_state``, which torchmetrics 1.0 lacks."""
    return {name: getattr(metric, name) for name in metric._defaults}
