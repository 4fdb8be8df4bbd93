"""What a step, a validation and a save cost one rank of 8 and of 512. The counts do not depend on the machine."""

import sys
from collections import Counter
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

from benchmarks.cost.rank import ALONE, MODES, SMALL, run_rank
from benchmarks.cost.trace import HostWait, Message
from tests.harness import run_command

ROOT = Path(__file__).parents[2]
OURS = [name for name, mode in MODES.items() if mode.kind == "coll"]
QUICK = ("all_reduce", "overlap_bf16")


@cache
def run(name, world, until="step", shape=SMALL, **options):
    """The buckets are alike at every world size, unless ``options`` say otherwise."""
    mode = MODES[name]
    if mode.kind == "coll":
        options = {"bucket_mb": 1} | ({"sync_every": 2} if name == "local_sgd" else {}) | options
    return run_rank(replace(mode, options={**mode.options, **options}), world, shape, until=until)


@cache
def operations_alone():
    return run_rank(ALONE, 1, SMALL, until="step").counts("step").operations


def each(names):
    return pytest.mark.parametrize(
        "name", [pytest.param(n, marks=[] if n in QUICK else pytest.mark.slow) for n in names]
    )


@each(OURS)
def test_a_steady_step_has_one_control_exchange_of_log2_rounds(name):
    # torch's wrapper is preceded by a frame, and NonFiniteGuard's must follow it. Local SGD agrees on each average.
    exchanges = {"torch_ddp": 2, "local_sgd": 1.5}.get(name, 1)
    for world, rounds in ((8, 3), (512, 9)):
        steps = run(name, world)
        control = [message for message in steps.during("step", Message) if message.on_host]
        assert {message.kind for message in control} == {"send", "recv"}
        assert max(Counter((m.kind, m.peer) for m in control).values()) <= exchanges * steps.steps
        assert steps.counts("step").control_rounds <= exchanges * rounds


@each(OURS)
def test_the_host_never_waits_in_a_steady_step(name):
    assert run(name, 8).during("step", HostWait) == run(name, 512).during("step", HostWait) == []


@each([name for name in OURS if name != "invariant"])
def test_operations_per_bucket_at_most_double_from_8_to_512_ranks(name):
    few, many = (run(name, world).counts("step") for world in (8, 512))
    assert many.collectives <= 2 * few.collectives
    assert 0 < many.operations - operations_alone() <= 2 * (few.operations - operations_alone())


@pytest.mark.slow
def test_the_invariant_mode_adds_at_most_one_operation_per_rank_and_bucket():
    buckets = sum(message.kind == "all_to_all" for message in run("invariant", 512).during("step", Message))
    few, many = (run("invariant", world).counts("step").operations for world in (8, 512))
    assert many - few <= (512 - 8) * buckets


def whole_run(world, layers=1):
    return run("reduce_scatter", world, "save", replace(SMALL, layers=layers, width=64), bucket_mb=25)


@pytest.mark.slow
def test_a_sharded_save_takes_messages_by_the_bucket_and_one_from_each_rank():
    runs = whole_run(8), whole_run(8, layers=4), whole_run(512)
    for each in runs:  # Adam has two tensors for each bucket, as a step has two collectives
        assert 0 < each.counts("save").collectives <= each.counts("step").collectives
    few, deep, many = (each.counts("save") for each in runs)
    assert deep.control_messages == few.control_messages
    assert many.control_rounds <= few.control_rounds * 9 / 3
    assert many.control_messages <= few.control_messages * 9 / 3 + 511


@pytest.mark.slow
def test_a_validation_grows_by_log2_rounds_alone():
    few, many = (whole_run(world).counts("validation") for world in (8, 512))
    assert (many.collectives, many.operations, many.host_waits) == (few.collectives, few.operations, 0)
    assert many.control_rounds <= few.control_rounds * 9 / 3


@pytest.mark.slow
def test_the_exact_modes_send_what_ddp_and_fsdp2_do():
    ring = 2 * 7 / 8 * sum(param.nbytes for param in SMALL.build().parameters())
    for name in ("ddp", "fsdp2", "all_reduce", "reduce_scatter", "overlap", "torch_ddp"):
        assert run(name, 8).counts("step").collective_bytes == pytest.approx(ring, rel=0.01), name
    assert run("overlap_bf16", 8).counts("step").collective_bytes == pytest.approx(ring / 2, rel=0.01)


@pytest.mark.slow
def test_the_command_prints_the_counts_and_rewrites_a_page(tmp_path):
    page = tmp_path / "page.md"
    page.write_text((ROOT / "docs/scaling.md").read_text())
    arguments = ["reduce_scatter", "--small", "--ranks", "8", "--write", page]
    result = run_command([sys.executable, "-m", "benchmarks.cost", *arguments], cwd=ROOT)
    assert result.returncode == 0, result.stdout
    assert "`reduce_scatter` (rank 1)" in result.stdout
    assert page.read_text().count("| `reduce_scatter` |") == 4
    assert "| `ddp` |" not in page.read_text()
    assert page.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
