"""Hydra's submitit launcher, with its local executor."""

import json
from pathlib import Path

import pytest
import torch

from tests.cli.commands import QUIET, alone, succeeded
from tests.cli.conftest import own_cache, project  # noqa: F401  fixtures

pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
pytestmark = pytest.mark.slow

LAUNCHER = ("hydra/launcher=submitit_local", "hydra.sweep.dir=sweep", "--multirun")
WARNING = """
import os, signal
import lightning.pytorch as pl

class Warn(pl.Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 2 and trainer.is_global_zero and trainer.ckpt_path is None:
            os.kill(os.getppid(), signal.SIGUSR2)  # to submitit's task
"""


def test_the_command_finds_its_configs_starts_its_ranks_and_resumes_when_requeued(project):  # noqa: F811
    Path("conf/warning.py").write_text(WARNING)
    arguments = (*project, *QUIET, "trainer.max_steps=40", "+callbacks.warn._target_=warning.Warn")
    succeeded(alone(*arguments, *LAUNCHER))
    seen = json.loads(Path("sweep/0/seen1.json").read_text())
    assert seen["world"] == 2 and seen["first_step"] >= 3
    assert torch.load("sweep/0/checkpoints/last.ckpt", weights_only=True)["global_step"] == 40


def test_an_own_app_is_told_how_to_get_its_ranks(project, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.syspath_prepend(tmp_path)
    outcome = alone(*QUIET, *LAUNCHER, module="own")
    assert outcome.code == 1 and "hydra.launcher.tasks_per_node=2" in outcome.output, outcome.output
