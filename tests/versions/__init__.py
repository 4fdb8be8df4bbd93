"""For tests that use what Lightning 2.6 has added: ``weights_only=`` for loading, and ``WeightAveraging``."""

import lightning.pytorch as pl
import pytest

from lightning_coll.strategy.lightning_versions import weights_only_keyword

SAFELY = weights_only_keyword(True)
HAS_AVERAGING = hasattr(pl.callbacks, "WeightAveraging")
needs_averaging = pytest.mark.skipif(not HAS_AVERAGING, reason="this Lightning has no WeightAveraging")


def optional_averaging(name="WeightAveraging", **options):
    """That callback, or an idle one where it does not exist, so that the rest of a test still runs."""
    return getattr(pl.callbacks, name)(**options) if HAS_AVERAGING else pl.Callback()
