"""The whole command at toy sizes. Nothing here depends on how fast the machine is."""

import json
import math
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.compare import bf16_kernels
from benchmarks.compare.__main__ import main
from benchmarks.compare.cases import CASES
from benchmarks.compare.contenders import CONTENDERS, Contender
from tests.harness import run_command

ROOT = Path(__file__).parents[2]


def smoke(*arguments):
    code = main([*arguments, "--smoke", "--out", "out"])
    return code, json.loads(Path("out/results.json").read_text())["cases"]


@pytest.fixture(autouse=True)
def without_deepspeed(monkeypatch):
    """Its first start compiles C++."""
    monkeypatch.setitem(sys.modules, "deepspeed", None)


@pytest.mark.slow
def test_the_command_writes_tables_json_and_a_chart(tmp_path):
    contenders = [name for name in CASES["main"].contenders if name != "deepspeed"]
    command = [sys.executable, "-m", "benchmarks.compare", "main", "--smoke", "--contenders", *contenders]
    run = run_command([*command, "--out", tmp_path], cwd=ROOT)
    assert run.returncode == 0, run.stdout
    results = json.loads((tmp_path / "results.json").read_text())
    samples = results["cases"]["main"]["samples"]
    assert {name: len(rounds) for name, rounds in samples["step_s"].items()} == dict.fromkeys(contenders, 2)
    for name in ("ddp", "ddp_zero", "fsdp2", "all_reduce", "reduce_scatter"):
        assert samples["losses"][name] == pytest.approx(samples["losses"]["tuned_ddp"], rel=1e-5)
    assert {target["verdict"] for target in results["targets"]} == {"not judged: the case was changed", "not measured"}
    tables = [line for line in (tmp_path / "results.md").read_text().splitlines() if line.startswith("|")]
    assert tables == [line for line in run.stdout.splitlines() if line.startswith("|")]
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["validation", "shaped", "local_sgd", "invariant", "muon"])
def test_each_mode_runs(name):
    code, cases = smoke(name, "--rounds", "1")
    assert code == 0, cases[name]["errors"]
    if cases[name]["caption"].startswith("Not run"):
        pytest.skip(cases[name]["caption"])
    assert list(cases[name]["samples"]["step_s"]) == list(CASES[name].contenders)


def test_memory_scaling_and_quality_run():
    code, cases = smoke("memory", "tensors_x10", "quality", "--contenders", "reduce_scatter", "--ranks", "2")
    assert code == 0
    peaks = {quantity: values["reduce_scatter"][0] for quantity, values in cases["memory"]["samples"].items()}
    assert 0 < peaks["steady_bytes"] <= peaks["above_baseline_bytes"] < peaks["whole_bytes"]
    assert [row[1] for row in cases["tensors_x10"]["rows"]] == ["set-up", "step", "checkpoint", "resume"]
    first, second = cases["quality"]["samples"]["val_loss"]["reduce_scatter"]
    assert first != second
    assert [first, second] == pytest.approx([math.log(256)] * 2, abs=0.2)  # two steps from a uniform guess at a byte


def test_masters_run_beside_a_smaller_ddp():
    code, cases = smoke("masters", "--ranks", "3")
    assert code == 0
    assert list(cases["masters"]["samples"]["steady_bytes"]) == ["tuned_ddp", "masters"]


def test_the_tiled_product_is_torchs():
    generator = torch.Generator().manual_seed(0)
    base, left, right = (torch.randint(3, size, generator=generator) for size in [(300,), (260, 5), (5, 300)])
    product = bf16_kernels.addmm(base.bfloat16(), left.bfloat16(), right.bfloat16(), beta=2, alpha=3)
    assert torch.equal(product, (2 * base + 3 * left @ right).bfloat16())


def test_a_contender_that_claims_to_be_exact_and_is_not_fails_the_run(monkeypatch):
    class Claiming(Contender):
        exact = True

    monkeypatch.setitem(CONTENDERS, "cheat", Claiming("apart"))
    code, cases = smoke("main", "--contenders", "tuned_ddp", "cheat")
    assert code == 1
    (error,) = cases["main"]["errors"]
    assert error.startswith("`cheat` is exact, but its loss is")


def test_a_lossy_contender_that_reaches_nan_fails_the_run():
    code, cases = smoke("tiny", "--contenders", "local_sgd:sync_every=1,outer_lr=1.0e+38")
    assert code == 1
    (error,) = cases["tiny"]["errors"]
    assert error.endswith("has a loss that is not finite.")


def test_a_crash_fails_the_run_and_the_others_still_report(capsys):
    code, cases = smoke("tiny", "--contenders", "ddp", "ddp:no_such_option=1")
    assert code == 1
    assert list(cases["tiny"]["samples"]["step_s"]) == ["ddp"]
    assert "unexpected keyword argument 'no_such_option'" in capsys.readouterr().err


def test_a_profile_shows_the_training_step():
    _, cases = smoke("tiny", "--contenders", "all_reduce", "--profile", "python")
    assert "run_backward" in cases["tiny"]["notes"][0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("mian", "there is no case 'mian'"),
        ("--contenders horovod", "no contender 'horovod'"),
        ("--contenders all_reduce:bucket_mb=-1", "bucket_mb=-1"),
        ("--contenders fsdp2:x=1", "Cannot read"),
        ("--rounds 0", "at least 1"),
        ("shaped --ranks 3", "2 ends"),
        ("main --rate 10gbit", "no effect"),
        ("quality --contenders fsdp2", "recipe unchanged"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        smoke(*arguments.split())
    assert message in capsys.readouterr().err
    assert not Path("out").exists()
