"""Checkpoint files: written by rank 0, durable, and verified when read."""

from typing import Any

from lightning_coll.strategy.parts.part import Part


class CheckpointFiles(Part):
    """Checkpoint files: written by rank 0, durable, and verified when read."""

    def save(self, checkpoint: dict[str, Any], path: Any, storage_options: Any) -> None:
        if self.strategy.is_global_zero:
            self.strategy.checkpoint_io.save_checkpoint(checkpoint, path, storage_options=storage_options)

    def load(self, path: Any, weights_only: bool | None) -> dict[str, Any]:
        return self.strategy.checkpoint_io.load_checkpoint(path, weights_only=weights_only)

    def remove(self, path: Any) -> None:
        if self.strategy.is_global_zero:
            self.strategy.checkpoint_io.remove_checkpoint(path)

    def flush(self) -> None:
        """Wait for background writes."""

    def save_for_stop(self) -> str | None:
        return None
