"""verify leaves the caller as it was, and no file or process, however it ends."""

import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import lightning_coll
from lightning_coll import CollError, ConfigError
from lightning_coll.engines.parallel.comm_hooks import CommHook
from lightning_coll.verify import supervisor
from tests.cli.commands import is_running
from tests.harness import launch, run_command, run_ranks
from tests.verify.kit import Net, loader, verify
from tests.verify.test_faults import Counts


@pytest.fixture(autouse=True)
def leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", folder := tempfile.mkdtemp())
    monkeypatch.setenv("TMPDIR", folder)
    yield
    assert [name for name in os.listdir(folder) if not name.startswith("torchinductor")] == []
    assert not any(is_running(int(file.suffix[1:])) for file in tmp_path.glob("pid.*"))


class Hangs(Net):
    """Each rank also starts a process that leaves its group."""

    def on_train_start(self):
        child = subprocess.Popen(["sleep", "300"], start_new_session=True)
        for pid in (os.getppid(), child.pid, os.getpid()):
            Path(f"pid.{pid}").touch()

    def training_step(self, batch, batch_idx):
        if self.global_rank == 1:
            time.sleep(300)
        return self.loss(batch)


def when_hanging(action):
    def wait():
        while len(list(Path().glob("pid.*"))) < 5:
            time.sleep(0.05)
        action()

    threading.Thread(target=wait, daemon=True).start()


def test_the_function_keeps_its_name():
    assert callable(lightning_coll.verify) and supervisor.__name__ == "lightning_coll.verify.supervisor"


@pytest.mark.parametrize(
    ("arguments", "options", "kind", "words"),
    [
        ((Net(),), {}, ConfigError, "takes a function"),
        ((Net, 0), {}, ConfigError, r"devices=0"),
        ((loader,), {}, ConfigError, "returned DataLoader"),
        ((Net,), {"grad_synk": "all_reduce"}, ConfigError, "Did you mean 'grad_sync'"),
        ((Net,), {"limit_train_batches": 3}, ConfigError, "sets the Trainer's limit_train_batches"),
        ((lambda: 1 / 0,), {}, CollError, r"(?s)cannot be built.*ZeroDivisionError.*test_processes.py"),
        (
            (lambda: (Net(), DataLoader([[torch.ones(5)] * 2] * 4)),),
            {},
            CollError,
            r"(?s)does not train.*shapes.*in loss",
        ),
    ],
)
def test_mistakes_raise(arguments, options, kind, words):
    with pytest.raises(kind, match=words):
        verify(*arguments, **options)


@pytest.mark.slow
def test_a_hang_is_reported_with_its_line():
    report = verify(lambda: (Hangs(), loader()), hang_timeout_s=5)
    assert report.failed == ["replicas"] and "hangs" in str(report)
    assert 'Rank 1: File "' in str(report) and "in training_step" in str(report)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_caller_is_interrupted_or_killed(number):
    def call():
        when_hanging(lambda: os.kill(os.getpid(), number))
        verify(lambda: (Hangs(), loader()))

    (outcome,) = launch(call, 1)
    assert "KeyboardInterrupt" in outcome.output if number == signal.SIGINT else outcome.code == -number
    deadline = time.monotonic() + 30 * (number == signal.SIGKILL)
    while time.monotonic() < deadline and any(is_running(int(file.suffix[1:])) for file in Path().glob("pid.*")):
        time.sleep(0.05)


@pytest.mark.slow
def test_a_busy_caller_neither_hangs_nor_changes():
    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)]
        generators = torch.get_rng_state().tolist(), random.getstate()
        return dict(os.environ), generators, handlers, torch.get_num_threads(), os.listdir("/proc/self/fd")

    class Threaded(Net):
        def loss(self, batch):
            return super().loss(batch) + torch.zeros(2**18).sum()

    def call():
        torch.set_num_threads(4)
        torch.ones(2**20, requires_grad=True).exp().sum().backward()
        dist.init_process_group("gloo")
        module, before = Threaded(), state()
        weight = module.net[0].weight.clone()
        with torch.no_grad():
            report = verify(lambda: (module, loader()))
        assert state() == before and torch.equal(module.net[0].weight, weight)
        dist.barrier()
        return report

    (report,) = run_ranks(call, 1)
    assert report.ok and report.skipped == ["world_size"], report


@pytest.mark.slow
def test_a_caller_that_cannot_fork_sends_its_closure(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    data, lock = loader(), threading.Lock()

    class Local(Counts):
        pass

    report = verify(lambda: (Local(), data))
    assert report.failed == ["resume"] and "Local.calls" in str(report), report
    with pytest.raises(ConfigError, match="Create that object inside build"):
        verify(lambda: (Local(), data, lock))


@pytest.mark.slow
def test_a_script_of_the_other_package_needs_no_guard():
    Path("script.py").write_text(
        """
import pytorch_lightning as pl, torch, lightning_coll
print("started")
calls = 0
class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
    def training_step(self, batch):
        global calls
        calls += 1
        return self.layer(batch).square().mean() / calls
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
print(lightning_coll.verify(lambda: (Model(), torch.utils.data.DataLoader(torch.randn(40, 2), 2)), hang_timeout_s=120))
"""
    )
    output = run_command([sys.executable, "script.py"]).stdout
    assert output.count("started") == 1 and "FAILED resume\n" in output and "the variable calls" in output, output
    assert os.listdir() == ["script.py"]


@pytest.mark.slow
def test_the_oracle_does_not_rest_on_our_reducer(monkeypatch):
    exchange = CommHook.all_reduce
    monkeypatch.setattr(CommHook, "all_reduce", lambda self, bucket, flat: exchange(self, bucket, flat.mul_(1.01)))
    report = verify(lambda: (Net(), loader()))
    assert report.failed == ["gradients"] and "is 1.01 times" in str(report) and "please report it" in str(report)
