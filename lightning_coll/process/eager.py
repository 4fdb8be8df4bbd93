"""``torch.compiler.disable`` without its import of Dynamo, which would cost every plain script seconds."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from lightning_coll.process.import_hook import when_imported

F = TypeVar("F", bound=Callable[..., Any])


def skip_frame(function: Callable[..., Any]) -> None:
    """Keep Dynamo from compiling ``function`` by itself after a graph break. What it calls may still be compiled."""
    when_imported("torch._dynamo", lambda: torch._dynamo.eval_frame.skip_code(function.__code__))


def never_compiled(function: F) -> F:
    """Make ``torch.compile`` break its graph at ``function``, and run it and all that it calls as written."""
    target: Callable[..., Any] = function

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs)

    def disable() -> None:
        nonlocal target
        target = torch.compiler.disable(function)
        skip_frame(call)  # or each kind of argument compiles it anew

    when_imported("torch._dynamo", disable)
    return cast(F, call)
