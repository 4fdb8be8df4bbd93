"""Fresh interpreters under the real launchers."""

import json
import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from lightning.pytorch import Trainer

from lightning_coll import CollStrategy, ConfigError
from tests.collectives.helpers import QUIET, set_launch_variables
from tests.harness import run_command, run_ranks

MPIRUN = shutil.which("mpirun.openmpi") or shutil.which("orterun")
needs_open_mpi = pytest.mark.skipif(not (MPIRUN and find_spec("mpi4py")), reason="needs Open MPI and mpi4py")
CPU = {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(Path(__file__).parents[2])}


@pytest.fixture(autouse=True)
def no_launcher():
    set_launch_variables()


def run_script(launcher, text):
    Path("script.py").write_text(text)
    return run_command([*launcher, "script.py"], env=CPU)


def mpirun(*options):
    as_root = ["--allow-run-as-root"] if os.getuid() == 0 else []
    return [MPIRUN, *as_root, "--oversubscribe", "--bind-to", "none", *options]


def test_a_pod_that_starts_its_own_ranks_is_the_node_that_rank_names():
    def first_rank(pod, world, nodes):
        set_launch_variables(RANK=pod, WORLD_SIZE=world)
        return Trainer(strategy=CollStrategy(), accelerator="cpu", devices=2, num_nodes=nodes, **QUIET).global_rank

    def run():
        for world, nodes in ((2, 1), (3, 2)):
            with pytest.raises(ConfigError, match="NODE_RANK"):
                first_rank(1, world, nodes)
        return [first_rank(0, 2, 2), first_rank(1, 2, 2), first_rank(2, 6, 3)]

    assert run_ranks(run, 1) == [[0, 2, 4]]


LIGHTNING_SCRIPT = """
import lightning.pytorch as pl
from lightning_coll import CollStrategy, collectives, ranks
from tests.collectives.helpers import QUIET, Probe, place

class Model(Probe):
    def on_train_end(self):
        collectives.rank_print("trained", self.observed, self.weight.item())

if __name__ == "__main__":
    for method in ("spawn", "popen") if ranks.rank0() else ("popen",):
        strategy = CollStrategy(start_method=method, pin_cpus=False)
        trainer = pl.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_steps=1, **QUIET)
        collectives.rank_print("before", method, place())
        trainer.fit(Model())
        collectives.rank_print("after", method, place())
"""


@pytest.mark.slow
def test_lightning_spawns_the_ranks_and_then_reruns_the_script():
    result = run_script([sys.executable], LIGHTNING_SCRIPT)
    assert result.returncode == 0, result.stdout
    expected = [f"[rank 0/1] {when} spawn (0, 0, 1)" for when in ("before", "after")]
    for rank in range(2):
        expected += [f"[rank {rank}/2] {when} popen ({rank}, {rank}, 2)" for when in ("before", "after")]
        expected += [f"[rank {rank}/2] trained ({rank}, {rank}, 2) -1.5"] * 2
    assert sorted(line for line in result.stdout.splitlines() if line in expected) == sorted(expected), result.stdout


RESTARTING_SCRIPT = """
import os, time
import torch
from lightning_coll import collectives, ranks

attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
before = ranks.dist_info()[:3]
time.sleep(0.3 * (ranks.get_global_rank() == attempt))  # the early rank finds the dead ranks' addresses in the store
with collectives.init():
    total = collectives.all_reduce(torch.ones(1)).item()
    collectives.rank_print(attempt, before, ranks.dist_info().launcher, total)
    collectives.barrier()
    if attempt == 0:
        os._exit(1)
"""


@pytest.mark.slow
def test_torchrun_restarts_the_ranks():
    torchrun = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--max-restarts=1"]
    result = run_script(torchrun, RESTARTING_SCRIPT)
    assert result.returncode == 0, result.stdout
    for attempt, rank in [(0, 0), (0, 1), (1, 0), (1, 1)]:
        assert f"[rank {rank}/2] {attempt} ({rank}, {rank}, 2) torchrun 2.0" in result.stdout


@needs_open_mpi
@pytest.mark.slow
def test_mpirun_starts_the_doctor_with_an_address_on_one_rank_only():
    doctor = "lightning-coll-doctor --json --sizes 4K --iterations 1 >report$OMPI_COMM_WORLD_RANK"
    first = ["-n", 1, "env", "MASTER_ADDR=localhost", "sh", "-c", doctor]
    result = run_command(mpirun(*first, ":", "-n", 1, "sh", "-c", doctor), env=CPU)
    assert result.returncode == 0, result.stdout
    report = json.loads(Path("report0").read_text())
    assert (report["ok"], report["launcher"], report["differences"]) == (True, "openmpi", {})
    assert [(facts["rank"], facts["local_rank"]) for facts in report["ranks"]] == [(0, 0), (1, 1)]
    assert report["ranks"][1]["variables"]["MASTER_ADDR"] == "localhost"


@needs_open_mpi
@pytest.mark.slow
def test_mpirun_starts_the_app():
    app = ["lightning-coll", "trainer.max_steps=2", "trainer.limit_val_batches=1"]
    result = run_command(mpirun("-n", 2, *app), env=CPU)
    assert result.returncode == 0, result.stdout
    (folder,) = Path("outputs").glob("*/*")
    assert sorted(log.name for log in folder.glob("rank*.log")) == ["rank0.log", "rank1.log"]
    assert result.stdout.count("Connected 2 rank(s) over gloo") == 1, result.stdout
