"""Arguments that the Trainer acts on but does not keep."""

import inspect
import sys
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector

from lightning_coll.local.call_site import outwards


def determinism_arguments() -> tuple[Any, Any]:
    """``deterministic`` and ``benchmark`` of the Trainer that is being built further up this stack.

    torch's flags cannot stand in for them: there, ``deterministic=False`` looks just like the default.
    """
    for frame, _ in outwards(sys._getframe(1)):
        if frame.f_code is _AcceleratorConnector.__init__.__code__:
            return frame.f_locals["deterministic"], frame.f_locals["benchmark"]
    return None, None


def given_ckpt_path() -> Any:
    """``ckpt_path`` as given to the ``fit`` further up this stack. Only the launcher's frame still has it."""
    for frame, _ in outwards(sys._getframe(1)):
        if frame.f_code is Trainer._fit_impl.__code__ and frame.f_back is not None:
            launch = frame.f_back.f_locals
            call = inspect.signature(Trainer._fit_impl).bind_partial(None, *launch.get("args", ()))
            return call.arguments.get("ckpt_path")
    return None
