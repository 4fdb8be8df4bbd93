import importlib
import sys

import pytest

import lightning_coll


def test_windows_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(ImportError, match="needs Linux"):
        importlib.reload(lightning_coll)
