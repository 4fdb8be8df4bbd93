"""``load_from_checkpoint`` involves no Trainer and has no hook before it builds the module, so it is wrapped."""

import functools
from importlib import import_module
from typing import Any

from lightning.pytorch.core import saving

from lightning_coll.strategy import lightning_names as names


def reveal_environment_on_load() -> None:
    """Checkpoints that ``CollStrategy`` did not write load as ever."""
    load_state = names.load_state(saving)

    @functools.wraps(load_state)
    def load_revealed(cls: Any, checkpoint: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        import_module("lightning_coll.engines.checkpoints.env_references").reveal_hyperparameters(checkpoint)
        return load_state(cls, checkpoint, *args, **kwargs)

    names.load_state.set(saving, load_revealed)
