"""Options, names, launchers, and the watchdog in a loop that never says that it has ended."""

import inspect
import os
import sys
import time
from pathlib import Path

import pytest
import torch
from lightning.fabric import Fabric

import lightning_coll
from lightning_coll import ConfigError
from lightning_coll.fabric import CollStrategy
from tests.fabric.kit import batch, make_fabric, net, sgd, weights
from tests.harness import launch, report, run_command, run_ranks
from tests.watchdog.drill import hurry


def test_each_option_of_the_trainer_is_taken_or_refused_by_name():
    ours = inspect.signature(CollStrategy).parameters
    for name, theirs in inspect.signature(lightning_coll.CollStrategy).parameters.items():
        if name in ours:
            assert ours[name].default == theirs.default
        else:
            with pytest.raises(ConfigError, match=rf"\({name}=...\) needs the Trainer"):
                CollStrategy(**{name: theirs.default})
    for name, value in [("grad_sync", "local_sgd"), ("deterministic", "invariant")]:
        with pytest.raises(ConfigError, match=f"{value}.* needs the Trainer"):
            CollStrategy(**{name: value})


def one_step(fabric):
    model, optimizer = fabric.setup(model := net(fabric.global_rank), sgd(model))
    fabric.backward(model(batch(fabric, 0)).sum())
    optimizer.step()
    return fabric.all_gather(weights(model)).tolist()


def fork_by_name():
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK", "MASTER_PORT"):
        del os.environ[name]
    fabrics = [Fabric(accelerator="cpu", devices=2, strategy=name) for name in ("ddp_coll_notebook", "ddp_notebook")]
    assert isinstance(fabrics[0].strategy, CollStrategy)
    return [fabric.launch(one_step) for fabric in fabrics]


def test_forked_ranks_return_what_ddp_does():
    [(ours, stock)] = run_ranks(fork_by_name, 1)
    torch.testing.assert_close(ours, stock)


def hang_on_rank_one():
    hurry()
    fabric = make_fabric({"hang_timeout_s": 1})
    one_step(fabric)
    if fabric.global_rank == 1:
        time.sleep(100)
    fabric.barrier()


@pytest.mark.slow
def test_a_hang_ends_the_job():
    outcomes = launch(hang_on_rank_one, 2, timeout=60)
    assert all(outcome.code for outcome in outcomes) and "Rank 1 did not arrive" in report(outcomes)


SCRIPT = """
import sys, time, torch
import lightning_coll
from lightning_fabric import Fabric

fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp_coll_sharded")
fabric.launch()
assert type(fabric.strategy).__module__.startswith("lightning_coll.lightning_fabric")
assert not {"lightning", "pytorch_lightning"} & set(sys.modules)
model = torch.nn.Linear(100, 1)
model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters()))
for step in range(3):
    if sys.argv[1] == "raise" and step == 2 and fabric.global_rank == 1:
        raise ZeroDivisionError
    fabric.backward(model(torch.ones(100)).sum())
    optimizer.step()
if fabric.global_rank == 0:
    time.sleep(4)
    print("rank 0 has finished alone")
"""


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["return", "raise"])
def test_a_script_on_the_stand_alone_package_needs_no_teardown(ending):
    Path("script.py").write_text(SCRIPT)
    result = run_command([sys.executable, "script.py", ending], timeout=150)
    if ending == "return":
        assert result.returncode == 0 and "finished alone" in result.stdout, result.stdout
        assert "Traceback" not in result.stdout and not list(Path().glob("watchdog-*"))
    else:
        assert result.returncode and "Rank 1 failed with ZeroDivisionError" in result.stdout, result.stdout


def run_example(*arguments):
    from lightning_coll.examples import fabric_gpt

    return fabric_gpt.main(["--devices", "2", "--save-every", "2", *arguments])


@pytest.mark.slow
def test_the_example_resumes_exactly():
    for folder, steps in [("whole", "4"), ("cut", "2"), ("cut", "4")]:
        run_ranks(run_example, 2, "--out", folder, "--steps", steps)
    whole, cut = (torch.load(f"{folder}/last.ckpt") for folder in ("whole", "cut"))
    assert cut["step"] == 4
    torch.testing.assert_close(cut["model"], whole["model"], rtol=0, atol=0)
