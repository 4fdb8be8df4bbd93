"""Binding devices. GPUs are played by a stand-in for torch.cuda that records the calls that would need a context."""

import os
import time
from pathlib import Path
from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist

from lightning_coll import CollStrategy, ConfigError, ranks, set_device
from lightning_coll.process import devices
from lightning_coll.process.placement import joined
from tests.harness import launch, make_trainer, run_ranks
from tests.process.models import Tiny, succeeded


class FakeCuda:
    def __init__(self, count, patch=setattr):
        self.calls, self.reserved, self.contexts = [], 0, set()
        patch(torch.cuda, "is_available", lambda: count > 0)
        patch(torch.cuda, "device_count", lambda: count)
        patch(torch.cuda, "max_memory_reserved", lambda device: self.reserved)
        patch(devices, "_has_context", lambda index: index in self.contexts)
        for name in ("set_device", "get_device_capability", "get_device_properties", "get_device_name"):
            patch(torch.cuda, name, lambda device=None, name=name: self.call(name, device))

    def call(self, name, device):
        self.calls.append((name, str(device)))
        properties = SimpleNamespace(name="H100", pci_domain_id=0, pci_bus_id=0x3B, pci_device_id=0)
        return (7, 0) if name == "get_device_capability" else properties


@pytest.fixture
def gpus(monkeypatch):
    monkeypatch.setattr(devices, "_chosen", None)
    monkeypatch.setattr(joined, "device", None)
    return lambda count: FakeCuda(count, monkeypatch.setattr)


def as_local_rank(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="8")


@pytest.mark.parametrize(
    ("arguments", "visible", "expected"),
    [
        (["cuda"], 4, "cuda:2"),
        (["cuda"], 1, "cuda:0"),
        (["GPU", 3], 4, "cuda:3"),
        (["cuda", 0], 4, "cuda:0"),
        (["cuda:1"], 4, "cuda:1"),
        ([torch.device("cuda", 1), 1], 4, "cuda:1"),
        (["CPU"], 4, "cpu"),
    ],
)
def test_set_device(gpus, arguments, visible, expected):
    as_local_rank(2)
    cuda = gpus(visible)
    assert set_device(*arguments) == ranks.get_device() == torch.device(expected)
    assert cuda.calls == ([] if expected == "cpu" else [("set_device", expected)])


@pytest.mark.parametrize(
    ("arguments", "visible", "message"),
    [
        (["tpu"], 2, "expected one of 'cpu', 'cuda'"),
        ([0], 2, "expected one of"),
        (["cuda:x"], 2, "expected one of"),
        (["cuda", -1], 2, "integer of at least 0"),
        (["cuda", True], 2, "integer of at least 0"),
        (["cuda", "1"], 2, "integer of at least 0"),
        (["cuda:0", 1], 2, "indices differ"),
        (["cuda", 2], 2, "index 2 is out of range: this process sees cuda:0 to cuda:1"),
        (["cuda"], 2, "index 2 is out of range"),
        (["cuda"], 0, "sees no cuda device"),
        (["npu"], 2, "sees no npu device"),
        (["cpu", 5], 2, "one CPU device"),
    ],
)
def test_a_refused_call_changes_nothing(gpus, arguments, visible, message):
    as_local_rank(2)
    cuda = gpus(visible)
    with pytest.raises(ConfigError, match=rf"Local rank 2: set_device\(.*{message}"):
        set_device(*arguments)
    assert not cuda.calls and joined.device is None


def test_a_change_is_refused_once_the_device_holds_memory(gpus):
    cuda = gpus(4)
    set_device("cuda", 0)
    set_device("cuda", 1)
    cuda.reserved = 512
    assert set_device("cuda:1") == torch.device("cuda", 1)
    for other in ("cuda:0", "cpu"):
        with pytest.raises(ConfigError, match="cuda:1 is already in use"):
            set_device(other)
    assert ranks.get_device() == torch.device("cuda", 1)


def test_a_change_is_refused_once_the_ranks_have_connected():
    def run():
        set_device("cpu")
        make_trainer(max_steps=1).fit(Tiny())
        FakeCuda(2)
        assert set_device("cpu") == torch.device("cpu")
        with pytest.raises(ConfigError, match="cpu is already in use"):
            set_device("cuda")

    run_ranks(run, 2)


class Connecting(Exception):
    pass


def until_connecting(**options):
    """Run a fit on pretended GPUs until it builds the process group; return what it asked of torch."""

    def stop(backend, **given):
        Path(f"arrived{given['rank']}").touch()
        while len(list(Path().glob("arrived*"))) < given["world_size"]:  # rank 0 takes the store with it
            time.sleep(0.01)
        raise Connecting(backend, given["rank"], given["world_size"], str(given["device_id"]))

    dist.init_process_group, dist.is_backend_available = stop, lambda backend: True
    trainer = pl.Trainer(strategy=CollStrategy(), accelerator="cuda", logger=False, max_steps=1, **options)
    with pytest.raises(Connecting) as caught:
        trainer.fit(Tiny())
    return caught.value.args


def under_srun():
    rank = os.environ["RANK"]
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "NODE_RANK"):
        del os.environ[name]
    os.environ.update(SLURM_PROCID=rank, SLURM_LOCALID=rank, SLURM_NODEID="0", SLURM_STEP_ID="0", SLURM_NNODES="1")
    os.environ.update(dict.fromkeys(("SLURM_NTASKS", "SLURM_NTASKS_PER_NODE", "SLURM_STEP_TASKS_PER_NODE"), "2"))


def test_tasks_that_slurm_shows_one_gpu_each_are_told_what_that_costs():
    def run():
        under_srun()
        FakeCuda(1)
        until_connecting(devices=1)

    assert [outcome.output.count("--gpus-per-node") for outcome in launch(run, 2)] == [1, 0]


@pytest.mark.parametrize(
    ("visible", "chosen", "launcher", "expected"),
    [
        ("0,1,2,3", [2, 3], None, ["cuda:2", "cuda:3"]),
        ("GPU-8932f937,MIG-4c1a77e0", "auto", None, ["cuda:0", "cuda:1"]),
        ("GPU-8932f937", 1, None, ["cuda:0", "cuda:0"]),
        ("5", "auto", under_srun, ["cuda:0", "cuda:0"]),
    ],
)
def test_each_rank_binds_its_gpu_first_and_touches_no_other(visible, chosen, launcher, expected):
    def run():
        os.environ["CUDA_VISIBLE_DEVICES"] = visible
        if launcher:
            launcher()
        cuda = FakeCuda(visible.count(",") + 1)
        return until_connecting(devices=chosen), cuda.calls

    for rank, (group, calls) in enumerate(run_ranks(run, 2)):
        assert group == ("nccl", rank, 2, expected[rank])
        assert calls[0] == ("set_device", expected[rank])
        assert {device for _, device in calls} == {expected[rank]}


def test_a_context_that_the_script_left_on_another_gpu_is_reported():
    def run():
        FakeCuda(2).contexts.add(0)
        until_connecting(devices=2)

    first, second = succeeded(run, 2)
    assert "CUDA context" not in first
    assert "runs on cuda:1 but already has a CUDA context on cuda:0" in second


def test_set_device_and_the_trainer_must_agree():
    def run():
        FakeCuda(4)
        set_device("cuda")
        with pytest.raises(ConfigError, match=r"set_device chose cuda:\d, but the Trainer gives this rank cuda:[23]"):
            until_connecting(devices=[2, 3])

    run_ranks(run, 2)


def test_a_gpu_is_described_by_its_place_on_the_bus(gpus):
    gpus(2)
    assert devices.describe(torch.device("cuda", 1)) == "cuda:1 H100 0000:3b:00.0"


def test_a_real_run_has_a_context_on_its_own_device_only(backend):
    def look(module):
        contexts = [index for index in range(torch.cuda.device_count()) if devices._has_context(index)]
        return module.device, ranks.get_device(), contexts

    def run():
        module = Tiny(look)
        make_trainer(max_steps=2).fit(module)
        return module.seen[-1]

    for device, bound, contexts in run_ranks(run, 2, backend=backend):
        assert device == bound
        assert contexts == ([] if device.type == "cpu" else [device.index])
