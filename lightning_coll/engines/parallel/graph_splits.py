"""Has ``torch.compile`` split a model's graph, as it does inside torch's wrapper.

One compiled graph gives all its gradients at once, so no bucket could leave during backward. Dynamo splits whatever it
compiles while the wrapper's class names an active instance, unless ``torch._dynamo.config.optimize_ddp`` says not to.
"""

from typing import Any

from torch.nn.parallel import DistributedDataParallel

from lightning_coll.engines.parallel.options import ParallelOptions
from lightning_coll.process.eager import never_compiled

_WRAPPER: Any = DistributedDataParallel
_DEFAULT_MB = 25.0
_LEAST_MB = 1.0  # Dynamo's first part has this size, and it refuses smaller ones


class GraphSplits:
    """A context manager for the forward pass. It stands in for the wrapper, of which Dynamo reads only the size."""

    def __init__(self, options: ParallelOptions) -> None:
        # Splits decide which kernels are fused, so invariant bits need the same ones for any ranks and buckets.
        size_mb = _DEFAULT_MB if options.invariant else max(options.bucket_mb or _DEFAULT_MB, _LEAST_MB)
        self.bucket_bytes_cap = int(size_mb * 2**20)
        self._outer: list[object] = []

    @never_compiled
    def __enter__(self) -> None:
        self._outer.append(_WRAPPER._active_ddp_module)
        _WRAPPER._active_ddp_module = self

    @never_compiled
    def __exit__(self, *_: object) -> None:
        _WRAPPER._active_ddp_module = self._outer.pop()
