"""Code written for ddp: the wrapper's attributes and keywords, and a process group of its own."""

import copy
import os
import pickle
from contextlib import nullcontext
from datetime import timedelta

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from hydra.utils import instantiate
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader

from lightning_coll import CollStrategy, ConfigError
from lightning_coll.callbacks import ReplicaCheck
from lightning_coll.comm.backend import Communicator
from lightning_coll.comm.groups import groups
from lightning_coll.engines.watchdog.watchdog import watched_runs
from tests.cli.test_schemas import composed
from tests.harness import make_trainer, run_ranks
from tests.parallel.models import Net, assert_close, batch, fit, own_batches, weights

EXACT = ["all_reduce", "reduce_scatter", "torch_ddp"]
MODES = [*EXACT, "local_sgd"]


class Plain(Net):
    """Has buffers, and a layer with the name of the wrapper's attribute."""

    def __init__(self):
        pl.LightningModule.__init__(self)
        torch.manual_seed(0)
        self.module = nn.Sequential(nn.Linear(10, 10), nn.BatchNorm1d(10)).double()
        self.make_optimizer = lambda params: torch.optim.SGD(params, lr=0.05, momentum=0.9)

    def __getstate__(self):
        return super().__getstate__() | {"make_optimizer": None}

    def forward(self, x):
        return self.module(x)

    def loss(self, batch):
        return (self(batch[0]) - batch[1]).square().mean()


class Manual(Plain):
    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.local, self.sent = False, [], 0

    def training_step(self, batch, index):
        model, optimizer, before = self.trainer.model, self.optimizers(), Communicator.total_bytes_sent
        assert model.module is self is self.trainer.strategy.model.module
        assert model.require_backward_grad_sync
        if index % 3 == 1:
            model.require_backward_grad_sync = False
        with model.no_sync() if index % 3 == 0 else nullcontext():
            self.manual_backward(self.loss(batch))
        if index % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()
        else:
            self.sent += Communicator.total_bytes_sent - before
            self.local.append(self.module[0].weight.grad.clone())

    def validation_step(self, batch, _):
        assert self.trainer.model.module is self


def stock_fit(module, **keywords):
    make_trainer(DDPStrategy(**keywords), max_epochs=1, use_distributed_sampler=False).fit(module, own_batches(6))


def accumulate_by_hand():
    stock_fit(expected := Manual())
    for mode in MODES:
        trainer = fit(module := Manual(), {"grad_sync": mode}, validate=True)
        assert trainer.model is module
        assert module.sent == 0
        if mode in EXACT:
            assert_close(module.local, expected.local, case=mode)
            assert_close(list(module.parameters()), list(expected.parameters()), case=mode)


def test_no_sync_keeps_gradients_local_as_under_ddp():
    run_ranks(accumulate_by_hand, 2, timeout=100)


class UsesModel(pl.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        model, x = trainer.strategy.model, torch.ones(2, 10, dtype=torch.float64)
        assert isinstance(model, Plain)
        assert model.loss == module.loss
        assert list(model.state_dict()) == list(module.state_dict())
        model.load_state_dict({f"module.{key}": value for key, value in weights(module).items()})
        model.load_state_dict(weights(module))
        model.note = 1
        for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert twin.module is not module
            assert_close(weights(twin.module), weights(module))
        assert_close(torch.compile(model, backend="eager")(x), module(x))
        assert model.process_group is dist.group.WORLD
        with pytest.raises(AttributeError, match="torch_ddp"):
            model.register_comm_hook(None, print)


def use_the_model():
    fit(torch.compile(Manual(), backend="eager"), {}, batches=3)
    fit(module := Plain(), {}, batches=1, callbacks=[UsesModel()])
    return module.note


@pytest.mark.slow
def test_the_model_still_acts_as_the_module():
    assert run_ranks(use_the_model, 1, timeout=100) == [1]


def keep_own_buffers(folder):
    keywords = {"broadcast_buffers": False, "static_graph": True, "gradient_as_bucket_view": True}
    stock_fit(expected := Plain(), **keywords)
    means = []
    for mode in MODES:
        options = {"grad_sync": mode, "timeout": timedelta(minutes=1), **keywords}
        saver = pl.callbacks.ModelCheckpoint(folder / mode, "{step}", every_n_train_steps=3, save_top_k=-1)
        fit(whole := Plain(), options, callbacks=[saver, ReplicaCheck(every_n_steps=1)])
        if mode in EXACT:
            assert_close(weights(whole), weights(expected), case=mode)
        fit(resumed := Plain(), options, ckpt_path=folder / mode / "step=3.ckpt")
        assert_close(weights(resumed), weights(whole), 0, mode)
        means.append(whole.module[1].running_mean)
    invariant = {"deterministic": "invariant", "micro_batches_per_step": 2}
    one, other, data = Plain(), Plain(), DataLoader([batch(index) for index in range(4)], batch_size=None)
    make_trainer(invariant, max_epochs=1).fit(one, data)
    make_trainer(invariant | keywords, max_epochs=1).fit(other, data)
    assert_close(weights(one), weights(other), 0)
    other.module[1].running_mean += dist.get_rank()
    with pytest.raises(ConfigError, match=r"differ by rank: module\.1\.running_mean"):
        make_trainer(invariant | keywords, max_epochs=1).fit(other, data)
    return means


@pytest.mark.slow
def test_buffers_that_are_not_broadcast_match_ddp_and_survive_a_resume(tmp_path):
    first, second = run_ranks(keep_own_buffers, 2, tmp_path, timeout=100)
    assert not any(map(torch.equal, first, second))


class StopsBroadcast(Plain):
    def on_train_start(self):
        self.trainer.model.broadcast_buffers = False


def stop_the_broadcast():
    stock_fit(expected := StopsBroadcast())
    for mode in EXACT:
        fit(module := StopsBroadcast(), {"grad_sync": mode}, callbacks=[ReplicaCheck(every_n_steps=1)])
        assert_close(weights(module), weights(expected), case=mode)


def test_the_broadcast_of_buffers_can_be_stopped_on_the_wrapper():
    run_ranks(stop_the_broadcast, 2, timeout=100)


class SavesInWindow(pl.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if index == 2:
            trainer.save_checkpoint(f"{trainer.default_root_dir}/window.ckpt")


def resume_in_a_window(folder):
    options, loop = {"broadcast_buffers": False}, {"accumulate_grad_batches": 2, "default_root_dir": folder}
    fit(whole := Plain(), options, callbacks=[SavesInWindow()], **loop)
    fit(resumed := Plain(), options, ckpt_path=folder / "window.ckpt", **loop)
    assert_close(weights(resumed), weights(whole), 0)


def test_own_buffers_survive_a_resume_while_accumulating(tmp_path):
    run_ranks(resume_in_a_window, 2, tmp_path, timeout=100)


def use_methods(strategy):
    rank = strategy.global_rank
    strategy.barrier()
    assert strategy.broadcast(rank, 1) == 1
    assert strategy.reduce(torch.tensor(float(rank))) == 0.5
    assert strategy.all_gather(torch.tensor(rank)).tolist() == [0, 1]
    assert strategy.reduce_boolean_decision(rank == 0, all=False)
    with strategy.block_backward_sync():
        pass


def outside_runs(folder):
    dist.init_process_group("gloo", timeout=timedelta(hours=3))
    for mode in MODES:
        trainer = make_trainer({"grad_sync": mode}, max_epochs=1, use_distributed_sampler=False)
        strategy = trainer.strategy
        use_methods(strategy)
        strategy.load_optimizer_state_dict({"optimizer_states": []})
        trainer.fit(Plain(), own_batches(2))
        use_methods(strategy)
        trainer.save_checkpoint(path := folder / f"{mode}.ckpt")
        checkpoint = strategy.load_checkpoint(path)
        for entry in checkpoint["optimizer_states"][0]["state"].values():
            entry["momentum_buffer"].fill_(7)
        strategy.load_model_state_dict(checkpoint)
        strategy.load_optimizer_state_dict(checkpoint)
        assert_close(
            strategy.optimizer_state(strategy.optimizers[0])["state"], checkpoint["optimizer_states"][0]["state"]
        )
        strategy.teardown()
    return groups.world.process_group._get_backend(torch.device("cpu")).options._timeout


def test_the_strategy_works_before_and_after_a_run_on_the_projects_group(tmp_path):
    assert run_ranks(outside_runs, 2, tmp_path, timeout=100) == [timedelta(hours=3)] * 2


def destroy_and_go_on(folder):
    rank, results = int(os.environ["RANK"]), []
    for number, (hook, backend) in enumerate([("on_fit_end", "cpu:gloo"), ("teardown", None), (None, "gloo")]):
        if backend:
            dist.init_process_group(backend, f"file://{folder}/{number}", rank=rank, world_size=2)
        leaves = pl.callbacks.LambdaCallback(**{hook: lambda *_, **__: dist.destroy_process_group()} if hook else {})
        trainer = fit(module := Plain(), {"grad_sync": "reduce_scatter"}, batches=2, callbacks=[leaves])
        results.append(weights(module))
        if not hook:
            dist.destroy_process_group()
        trainer.strategy.barrier()
    dist.init_process_group("gloo", f"file://{folder}/last", rank=rank, world_size=2)
    trainer.save_checkpoint(folder / "late.ckpt")
    assert len(torch.load(folder / "late.ckpt")["optimizer_states"][0]["state"]) == 4
    assert_close(results[1:], results[:-1], 0)


def test_a_project_may_start_and_destroy_the_process_group(tmp_path):
    run_ranks(destroy_and_go_on, 2, tmp_path, timeout=100)


def test_keywords_reach_the_core_and_the_wrapper():
    assert CollStrategy(bucket_cap_mb=5).options.for_core().bucket_mb == 5
    strategy = CollStrategy(grad_sync="torch_ddp", init_sync=False, ddp_kwargs={"broadcast_buffers": False})
    core = strategy.options.for_core()
    assert core.has_own_buffers
    assert core.wrapper_arguments().items() >= {"init_sync": False, "broadcast_buffers": False}.items()


@pytest.mark.parametrize(
    ("own_group", "options", "expected_s"),
    [
        (False, {"timeout": timedelta(hours=3)}, 3 * 3600),
        (True, {}, 3 * 3600),
        (False, {"timeout": 60}, 1800),
        (True, {"hang_timeout_s": 60}, 60),
    ],
)
def test_the_watchdog_waits_as_long_as_a_longer_timeout(own_group, options, expected_s):
    def run():
        if own_group:
            dist.init_process_group("gloo", timeout=timedelta(hours=3))
        seen = []
        looks = pl.callbacks.LambdaCallback(on_train_start=lambda *_: seen.append(watched_runs[-1]._watchdog))
        fit(Plain(), options, batches=1, callbacks=[looks])
        return seen[0]._hang_timeout_s

    assert run_ranks(run, 2) == [expected_s] * 2


def test_hydra_passes_a_timedelta():
    overrides = ["strategy.timeout={_target_:datetime.timedelta,hours:1}", "strategy.bucket_cap_mb=5"]
    options = instantiate(composed(*overrides).strategy).options
    assert (options.timeout, options.bucket_mb) == (3600, 5)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"bucket_mb": 5, "bucket_cap_mb": 6}, "set the same thing"),
        ({"grad_sync": "torch_ddp", "static_graph": True, "ddp_kwargs": {"static_graph": False}}, "the same thing"),
        ({"init_sync": False}, "use grad_sync='torch_ddp'"),
        ({"static_grahp": True}, "Did you mean 'static_graph'"),
    ],
)
def test_refused_keywords(keywords, message):
    with pytest.raises(ConfigError, match=message):
        CollStrategy(**keywords)
