"""Where a run's logs and reports go, as one process sees it."""

import os
import sys
from pathlib import Path

from fsspec.core import split_protocol


def hydra_folder() -> Path | None:
    """The output folder of the Hydra job that this process is running, if any."""
    module = sys.modules.get("hydra.core.hydra_config")
    if module is None or not module.HydraConfig.initialized():
        return None
    return local_folder(module.HydraConfig.get().runtime.output_dir)


def local_folder(folder: str | os.PathLike[str] | None) -> Path | None:
    """The absolute path, or None for a URL."""
    if folder is None:
        return None
    protocol, path = split_protocol(os.fspath(folder))
    return Path(os.path.abspath(os.path.expanduser(path))) if protocol in (None, "file", "local") else None
