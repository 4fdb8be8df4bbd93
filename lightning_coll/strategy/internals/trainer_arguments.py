"""Arguments that ``Trainer.__init__`` acts on but does not keep."""

import sys
from types import FrameType
from typing import Any

from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector


def determinism_arguments() -> tuple[Any, Any]:
    """``deterministic`` and ``benchmark`` of the Trainer that is being built further up this stack.

    torch's flags cannot stand in for them: there, ``deterministic=False`` looks just like the default.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code is _AcceleratorConnector.__init__.__code__:
            return frame.f_locals["deterministic"], frame.f_locals["benchmark"]
        frame = frame.f_back
    return None, None
