"""A small fit that calls a test's function at one step, and the checks that every fault shares."""

import contextlib
import inspect
import os
import signal
import time
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader

from lightning_coll.engines.watchdog import processes
from lightning_coll.engines.watchdog.peers import current_peers
from lightning_coll.engines.watchdog.processes import wait_until
from lightning_coll.engines.watchdog.timing import TIMING
from tests.harness import launch, make_trainer, run_ranks

FAULTY_STEP = 2
QUICK = {"beat_s": 0.1, "confirm_s": 0.6, "takeover_s": 1.0, "silent_s": 2.0, "parting_s": 0.6}


class Scripted(pl.LightningModule):
    def __init__(self, fault=None, lr=0.01):
        super().__init__()
        self.fault, self.lr = fault, lr
        self.layer = torch.nn.Linear(4, 1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr)

    def training_step(self, batch, batch_idx):
        loss = self.layer(batch).square().mean()
        if self.fault and self.global_step == FAULTY_STEP:
            self.fault(self)
        return loss

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.layer(batch).square().mean(), sync_dist=True)


def loader(dataset=None, workers=0):
    dataset = torch.ones(96, 4) if dataset is None else dataset
    return DataLoader(dataset, batch_size=2, num_workers=workers, worker_init_fn=_leave_the_group)


def _leave_the_group(_):
    """The harness kills each rank's process group at the end, which would hide an orphan."""
    os.setsid()
    Path(f"{os.getpid()}.pid").touch()


def hurry(**timing):
    """Inside a rank: the same watchdog with shorter waits."""
    vars(TIMING).update(QUICK, **timing)


def separate_hosts():
    """Inside a rank: no rank can see another's process."""
    name = f"host of {os.getpid()}"
    processes.pid_namespace = lambda: name


def fit(fault=None, strategy=None, timing=None, apart=False, dataset=None, workers=0, **options):
    hurry(**timing or {})
    if apart:
        separate_hosts()
    trainer = make_trainer(strategy, **{"max_steps": 5, **options})
    trainer.fit(Scripted(fault), loader(dataset, workers))
    return trainer


def strike(module, victim, action):
    """Every rank calls this. Once all have read the victim's place in a beat, the victim runs ``action``."""
    beat_now, posted = current_peers().beat_now, Path("posted")
    if module.global_rank != victim:
        wait_until(posted.exists, 100)
        return beat_now() or beat_now() or Path(f"{module.global_rank}.read").touch()
    readers = [Path(f"{rank}.read").exists for rank in range(module.trainer.world_size) if rank != victim]
    beat_now() or posted.touch() or [wait_until(has_read, 100) for has_read in readers], action()


def side_by_side(*cases):
    """Like ``parametrize``, but the cases run at once, each in a folder of its own: they mostly wait."""

    def decorate(check):
        def run_case():
            index = os.environ["RANK"]
            os.mkdir(index)
            os.chdir(index)
            print("case", cases[int(index)])
            check(*cases[int(index)])

        def test():  # a mark would take a lambda for its argument
            run_ranks(run_case, len(cases))

        return test

    return decorate


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    (offset,) = [i for i, line in enumerate(lines) if text in line and not line.lstrip().startswith("def ")]
    return f"{Path(inspect.getsourcefile(function)).name}:{first + offset}"


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def assert_all_end(pids):
    deadline = time.monotonic() + 30
    while (left := [pid for pid in pids if is_running(pid)]) and time.monotonic() < deadline:
        time.sleep(0.02)
    for pid in left:
        os.kill(pid, signal.SIGKILL)
    assert not left, "processes were left running"


STRIKE = line_of(strike, "action()")


class Ending:
    """Runs ``function`` on real ranks; all must end by themselves and leave no worker."""

    def __init__(self, world, function, backend="gloo"):
        outcomes = launch(function, world, backend=backend, timeout=120)
        self.codes = [outcome.code for outcome in outcomes]
        self.outputs = [outcome.output for outcome in outcomes]
        self.values = [outcome.value for outcome in outcomes]
        self.console = "\n".join(self.outputs)
        print(self.codes, self.console)
        self.workers = [int(file.stem) for file in Path().glob("*.pid")]
        assert_all_end(self.workers)
        self.mismatches = sorted(Path().rglob("watchdog-*-mismatch-*.txt"))
        self.files = sorted(set(Path().rglob("watchdog-*.txt")) - set(self.mismatches))

    def report(self):
        """The one report that ended the job. It is on the console once, and opens the file."""
        (file,) = [file for file in self.files if file.name.endswith("-failure.txt")]
        self.file = file.read_text()
        summary = self.file.partition("\n\n")[0]
        assert self.console.count(summary) == 1
        assert self.console.count(f"Stacks of all ranks: {file.absolute()}") == 1
        assert all(self.codes)
        return summary

    def assert_healthy(self):
        assert not any(self.codes)
        assert not self.files
        assert "[watchdog]" not in self.console
        assert "TCPStore" not in self.console
