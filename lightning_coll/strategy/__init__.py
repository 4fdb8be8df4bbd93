"""The strategy for Lightning's Trainer."""

# First, since its import runs our set-up, which needs modules of this package that must not be half imported then.
import lightning.pytorch  # noqa: F401
