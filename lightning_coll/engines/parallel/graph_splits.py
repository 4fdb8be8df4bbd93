"""Has ``torch.compile`` split a model's graph, as it does inside torch's wrapper.

One compiled graph gives all its gradients at once, so no bucket could leave during backward. Dynamo splits whatever it
compiles while the wrapper's class names an active instance, unless ``torch._dynamo.config.optimize_ddp`` says not to.
"""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from lightning_coll.engines.parallel.buckets import USUAL_MB
from lightning_coll.engines.parallel.options import ParallelOptions
from lightning_coll.process.eager import never_compiled
from lightning_coll.process.import_hook import when_imported
from lightning_coll.process.logs import get_logger

log = get_logger(__name__)

_WRAPPER: Any = DistributedDataParallel
_SPLITTER = "torch._dynamo.backends.distributed"
_LEAST_MB = 1.0  # Dynamo's first part has this size, and it refuses smaller ones


class GraphSplits:
    """A context manager for the forward pass. It stands in for the wrapper, of which Dynamo reads only the size."""

    def __init__(self, options: ParallelOptions) -> None:
        self.bucket_bytes_cap = int(max(options.bucket_mb or USUAL_MB, _LEAST_MB) * 2**20)
        self._outer: list[object] = []

    @never_compiled
    def __enter__(self) -> None:
        self._outer.append(_WRAPPER._active_ddp_module)
        _WRAPPER._active_ddp_module = self

    @never_compiled
    def __exit__(self, *_: object) -> None:
        _WRAPPER._active_ddp_module = self._outer.pop()


def _whole_on_failure(split: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo cannot split every graph that it can compile, such as one where a dynamic ``x.shape`` crosses a split."""

    @wraps(split)
    def compile_fn(splitter: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(_WRAPPER._active_ddp_module, GraphSplits):
            return split(splitter, graph, *args, **kwargs)
        try:
            return split(splitter, graph, *args, **kwargs)
        except Exception as error:
            # Dynamo also steers itself by exceptions.
            if len(getattr(splitter, "buckets", ())) < 2 or isinstance(error, torch._dynamo.exc.RestartAnalysis):
                raise
            log.info(
                "torch.compile cannot split a graph (%s), so its gradients leave only once all are computed. "
                "To overlap them with backward, compile block by block.",
                type(error).__name__,
            )
        context: Any = torch._guards.TracingContext.get()
        context.ddp_optimizer_ctx, context.fakify_first_call = None, False  # left by the parts
        return splitter.backend_compile_fn(graph, *args, **kwargs)

    return compile_fn


def _install() -> None:
    splitter: Any = sys.modules[_SPLITTER].DDPOptimizer
    splitter.compile_fn = _whole_on_failure(splitter.compile_fn)


when_imported(_SPLITTER, _install)
