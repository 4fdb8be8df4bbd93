"""A user's own Hydra app, and LightningCLI, with our strategy."""

import json
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from omegaconf import OmegaConf

from lightning_coll.examples.own_app import Regression
from tests.cli.commands import QUIET, alone, is_running, launched, succeeded
from tests.harness import make_trainer, run_ranks
from tests.versions import SAFELY


@pytest.fixture
def own(project, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    return {"module": "own"}


def witnessed(folder):
    ranks = [json.loads(path.read_text()) for path in sorted(folder.glob("seen*.json"))]
    times = [path.read_text() for path in folder.glob("now*")]
    assert len(times) == len(ranks) == ranks[0]["world"] and len(set(times)) == 1
    return ranks


@pytest.mark.parametrize("chdir", [False, True])
def test_ranks_of_a_launcher_share_one_folder_and_one_time(own, chdir, tmp_path):
    succeeded(*launched(2, *QUIET, f"hydra.job.chdir={chdir}", **own))
    (folder,) = tmp_path.glob("outputs/*")
    assert {rank["cwd"] for rank in witnessed(folder)} == {str(folder if chdir else tmp_path)}
    assert (folder / "rank1.log").exists() and (folder / "checkpoints/last.ckpt").exists()


@pytest.mark.slow
def test_spawned_ranks_share_one_folder_and_one_time(own, tmp_path):
    succeeded(alone(*QUIET, "strategy.start_method=spawn", "hydra.job.chdir=true", **own))
    (folder,) = tmp_path.glob("outputs/*")
    assert [rank["cwd"] for rank in witnessed(folder)] == [str(folder)] * 2


@pytest.mark.slow
def test_sweep_gives_each_job_its_ranks_and_outlives_a_failure(own, tmp_path):
    sweep = ("+jobs=fails,one,sharded", "hydra.job.chdir=true", "--multirun")
    jobs = {
        "fails": "failing_rank: 1",
        "one": "trainer: {devices: 1}",
        "sharded": "strategy: {grad_sync: reduce_scatter}",
    }
    Path("jobs").mkdir()
    for name, text in jobs.items():
        Path(f"jobs/{name}.yaml").write_text(f"# @package _global_\n{text}\n")
    outcome = alone(*QUIET, *sweep, **own)
    assert outcome.code == 1 and "planned failure" in outcome.output, outcome.output
    (tree,) = tmp_path.glob("multirun/*/*")
    ranks = [witnessed(tree / str(job)) for job in range(3)]
    assert [(len(job), job[-1]["grad_sync"]) for job in ranks] == [
        (2, "all_reduce"),
        (1, "all_reduce"),
        (2, "reduce_scatter"),
    ]
    assert [(tree / f"{job}/checkpoints/last.ckpt").exists() for job in range(3)] == [False, True, True]
    assert not any(is_running(rank["pid"]) for job in ranks for rank in job)
    assert not Path("outputs").exists()


def test_shipped_app_trains_and_loads_with_weights_only():
    arguments = (*QUIET, "hydra.run.dir=run", "model.width=8", "trainer.max_epochs=1")
    assert "Final loss" in succeeded(*launched(2, *arguments, module="lightning_coll.examples.own_app"))
    path = "run/checkpoints/last.ckpt"
    saved = torch.load(path, weights_only=True)["hyper_parameters"]["cfg"]
    assert saved["trainer"]["default_root_dir"] == str(Path("run").absolute())
    assert Regression.load_from_checkpoint(path, **SAFELY).net[0].out_features == 8


class Configured(pl.LightningModule):
    """Keeps its config as its hyperparameters, or as the one named ``cfg``."""

    whole = True

    def __init__(self, cfg):
        super().__init__()
        self.save_hyperparameters(cfg if self.whole else "cfg")
        self.net, self.betas = torch.nn.Linear(2, cfg.model.width), cfg.betas

    def training_step(self, batch):
        return self.net(batch).sum()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        optimizer.param_groups[0]["betas"] = self.betas
        return optimizer


def save_load_and_resume(whole):
    Configured.whole = whole
    cfg = OmegaConf.create({"size": 3, "model": {"width": "${size}"}, "betas": [0.9, 0.99], "more": {"unread": "???"}})
    loader = torch.utils.data.DataLoader(torch.ones(4, 2))
    model, path = Configured(cfg), None
    for epochs in (1, 2):  # the loaded module must save as well as the first one
        trainer = make_trainer(max_epochs=epochs)
        trainer.fit(model, loader, ckpt_path=path, **SAFELY)
        trainer.save_checkpoint(path := f"{epochs}.ckpt")
        model = Configured.load_from_checkpoint(path, **SAFELY)
    return trainer.global_step, model.net.out_features, list(model.betas)


@pytest.mark.parametrize("whole", [True, False])
def test_config_in_hyperparameters_survives_weights_only(whole):
    assert run_ranks(save_load_and_resume, 1, whole) == [(8, 3, [0.9, 0.99])]


CLI_CONFIG = """
trainer:
  accelerator: cpu
  devices: 2
  max_steps: 2
  strategy:
    class_path: lightning_coll.CollStrategy
    init_args: {grad_sync: reduce_scatter, bucket_mb: 1, deterministic: warn, groups: {all: [0, 1]}}
  callbacks:
    - class_path: lightning_coll.callbacks.RankLogging
      init_args: {dirpath: logs, console_ranks: all}
    - class_path: lightning_coll.callbacks.RankZeroCheckpoint
      init_args: {dirpath: saved, save_last: true}
    - class_path: lightning_coll.callbacks.ReplicaCheck
    - class_path: lightning_coll.callbacks.CommStats
    - class_path: lightning_coll.callbacks.NonFiniteGuard
"""


def fit_from_yaml():
    from mine import Data, Model

    sys.argv = ["cli", "fit", "--config=cli.yaml", "--model.lr=0.1", "--model.die_at=null", "--model.note=null"]
    Model.on_train_start = lambda self: None  # it writes to Hydra's folder
    options = LightningCLI(Model, Data).trainer.strategy.options
    return options.grad_sync, options.deterministic, options.groups


def test_lightning_cli_builds_the_strategy_and_callbacks(own):
    Path("cli.yaml").write_text(CLI_CONFIG)
    assert run_ranks(fit_from_yaml, 2) == [("reduce_scatter", "warn", {"all": [0, 1]})] * 2
    assert Path("logs/rank1.log").exists() and torch.load("saved/last.ckpt", weights_only=True)["global_step"] == 2
