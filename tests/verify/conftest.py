import math

import omegaconf  # noqa: F401  a checkpoint imports it, in each rank that does not find it here
import pytest

from lightning_coll.verify import recording, samples


@pytest.fixture(autouse=True)
def unhurried(monkeypatch):
    """On a busy machine verify would make fewer steps, and the tests count them."""
    for module, name in (recording, "_SAVE_AFTER_S"), (recording, "_STOP_AFTER_S"), (samples, "_MOST_S"):
        monkeypatch.setattr(module, name, math.inf)
