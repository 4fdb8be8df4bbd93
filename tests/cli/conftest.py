import shutil
from pathlib import Path

import pytest

import lightning_coll.cli.run  # noqa: F401  once here, and not in every forked command


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    """Converted texts go to the test's folder. Downloaded models stay where they are."""
    monkeypatch.setattr("lightning_coll.examples.text_files.cache_folder", lambda: tmp_path / "cache")


@pytest.fixture
def project(tmp_path):
    """A user's module and config folder, in the working folder."""
    shutil.copytree(Path(__file__).with_name("project"), tmp_path, dirs_exist_ok=True)
    return ("--config-dir", "conf", "model=mine", "data=mine")
