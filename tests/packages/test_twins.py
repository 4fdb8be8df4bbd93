"""The strategy and the callbacks under ``pytorch_lightning``, alone and beside ``lightning``."""

import importlib
import pickle
import pkgutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from lightning_coll import ConfigError
from lightning_coll.engines.watchdog import stacks
from lightning_coll.process.call_site import FrameCopy, user_line_among
from lightning_coll.process.packages import source_name, twin_name
from tests.cli.commands import QUIET, final_digest, launched, succeeded
from tests.harness import run_command, run_ranks

ROOT = Path(__file__).parents[2]
OURS = {"lightning.pytorch": "lightning_coll", "pytorch_lightning": "lightning_coll.pytorch_lightning"}
SILENT = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def load(package):
    """Lightning's package, our strategy for it, and our callbacks."""
    pl, ours, callbacks = map(importlib.import_module, (package, OURS[package], f"{OURS[package]}.callbacks"))
    return pl, ours.CollStrategy, callbacks


def test_no_twin_holds_anything_of_lightning_or_of_its_source():
    checked = 0
    for part in ("strategy", "callbacks"):
        package = importlib.import_module(f"lightning_coll.pytorch_lightning.{part}")
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            module = importlib.import_module(found.name)
            assert module.__file__ == importlib.import_module(source_name(found.name)).__file__
            for name, value in vars(module).items():
                home = value.__name__ if isinstance(value, type(sys)) else str(getattr(value, "__module__", ""))
                assert home != "lightning" and twin_name(home) == home, f"{found.name}.{name}"
                checked += 1
    assert checked > 1000


@pytest.mark.parametrize("package", OURS)
def test_names_give_the_strategy_of_the_trainers_package(package):
    pl, strategy, _ = load(package)
    for name in ("coll", "coll_sharded", "ddp_coll", "ddp_coll_sharded", "ddp_coll_notebook"):
        built = pl.Trainer(strategy=name, devices=1, **SILENT).strategy
        assert type(built) is strategy is pickle.loads(pickle.dumps(strategy))
        assert built.options.grad_sync == ("reduce_scatter" if "sharded" in name else "all_reduce")
        assert built.launcher.is_interactive_compatible == ("notebook" in name)


@pytest.mark.parametrize(("package", "other"), [tuple(OURS), tuple(OURS)[::-1]])
def test_the_other_packages_classes_are_refused_with_the_right_import(package, other):
    pl, (_, strategy, callbacks) = load(package)[0], load(other)
    with pytest.raises(ConfigError, match=f"`from {OURS[package]} import CollStrategy`"):
        pl.Trainer(strategy=type("Mine", (strategy,), {})())
    with pytest.raises(ConfigError, match=f"`from {OURS[package]}.callbacks import RankLogging`"):
        pl.Trainer(callbacks=callbacks.default_callbacks())


@pytest.mark.parametrize("package", OURS)
def test_a_notebook_is_told_our_name_for_it(package, monkeypatch):
    pl, strategy, _ = load(package)
    monkeypatch.setattr(f"{package}.trainer.connectors.accelerator_connector._IS_INTERACTIVE", True)
    for given, advice in (("ddp_coll", "ddp_coll_notebook"), (strategy(), "start_method"), ("ddp", "'ddp_notebook'")):
        with pytest.raises(Exception, match=advice):
            pl.Trainer(strategy=given, devices=2, **SILENT)


@pytest.mark.parametrize("package", OURS)
def test_lightnings_code_is_not_taken_for_the_users(package):
    pl = load(package)[0]
    assert not importlib.import_module(f"{OURS[package]}.strategy.user_code").is_user_code(pl.Callback.setup)
    assert user_line_among([(FrameCopy(pl.Trainer.fit.__code__, {}), 1)]) is None
    fetching = FrameCopy(SimpleNamespace(co_name="__next__"), {"__name__": f"{package}.loops.fetchers"})
    assert stacks.activity([(fetching, 1)]) == stacks.LOADING


def train(package, steps, folder, resume=None):
    pl, strategy, callbacks = load(package)

    class Model(pl.LightningModule):
        def __init__(self, width=8):
            super().__init__()
            self.save_hyperparameters()
            self.net = torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.Dropout(), torch.nn.Linear(width, 1))

        def training_step(self, batch):
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    torch.manual_seed(0)
    model, data = Model(), torch.utils.data.DataLoader(torch.randn(20, 4), batch_size=2, shuffle=True)
    saver = callbacks.RankZeroCheckpoint(dirpath=folder, every_n_train_steps=3, save_top_k=-1, filename="{step}")
    trainer = pl.Trainer(
        strategy=strategy(grad_sync="reduce_scatter", seed=1, pin_cpus=False),
        callbacks=[saver, callbacks.NonFiniteGuard(), callbacks.ReplicaCheck(), callbacks.ShardedEMA(decay=0.5)],
        devices=2,
        max_steps=steps,
        **SILENT,
    )
    trainer.fit(model, data, ckpt_path=resume)
    return trainer.strategy.state_digest(), sorted(torch.load(f"{folder}/step=6.ckpt")["callbacks"])


@pytest.mark.slow
def test_a_checkpoint_of_one_package_resumes_exactly_in_the_other():
    def in_one_process():
        whole = [train(package, 8, package) for package in OURS]
        pairs = zip(OURS, reversed(OURS), strict=True)
        return whole + [train(package, 8, f"{package}-2", f"{other}/step=3.ckpt") for package, other in pairs]

    for package in OURS:
        load(package)
    first, *others = run_ranks(in_one_process, 2)[0]
    assert others == [first] * 3


@pytest.mark.slow
def test_the_command_gives_the_same_state_on_either_package():
    load("pytorch_lightning")
    common = ("recipe=gan", "trainer.max_steps=4", *QUIET)
    stock = succeeded(*launched(2, *common, "hydra.run.dir=a"))
    twin = succeeded(*launched(2, *common, "hydra.run.dir=b", "lightning_package=pytorch_lightning"))
    assert final_digest(twin) == final_digest(stock)
    mixed = launched(
        1, *common, "lightning_package=pytorch_lightning", "model._target_=lightning_coll.examples.gan.GAN"
    )
    assert "must be a LightningModule from the package pytorch_lightning" in mixed[0].output


PROGRAM = """
import sys
import pytorch_lightning as pl
import lightning_coll
from pytorch_lightning.demos.boring_classes import BoringModel
from lightning_coll.pytorch_lightning.callbacks import default_callbacks

class Model(BoringModel):
    def on_train_end(self):
        assert "lightning" not in sys.modules
        print("trained with", type(self.trainer.strategy).__module__)

if __name__ == "__main__":
    assert "ddp_coll" in pl.strategies.StrategyRegistry
    strategy = lightning_coll.pytorch_lightning.CollStrategy(start_method="spawn")
    pl.Trainer(strategy=strategy, callbacks=default_callbacks(), accelerator="cpu", devices=1, max_steps=2).fit(Model())
    assert "lightning" not in sys.modules
"""


@pytest.mark.slow
def test_a_program_spawns_its_ranks_and_never_imports_lightning():
    Path("program.py").write_text(PROGRAM)
    result = run_command([sys.executable, "program.py"], env={"PYTHONPATH": str(ROOT)})
    assert result.returncode == 0 and "trained with lightning_coll.pytorch_lightning." in result.stdout, result.stdout


REPRESENTATIVE = ("strategy/test_loop_events.py", "resume/test_hooks.py", "metrics/test_adapter.py", "test_pickling.py")
REPRESENTATIVE += ("parallel/test_precision.py", "callbacks/test_replica_check.py")


@pytest.mark.slow
def test_a_part_of_the_suite_passes_on_pytorch_lightning():
    files = [f"tests/{file}" for file in REPRESENTATIVE]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "not slow", *files]
    result = run_command(command, 900, env={"TESTS_PACKAGE": "pytorch_lightning"}, cwd=ROOT)
    assert result.returncode == 0, result.stdout
