import json
import os
import tempfile

import pytest

from lightning_coll.cli import doctor
from lightning_coll.comm.backend import Communicator
from tests.collectives.helpers import set_launch_variables
from tests.harness import current_backend, run_ranks

COLLECTIVES = {"all_reduce", "reduce_scatter", "broadcast", "all_gather", "all_gather_v", "barrier"}
COLLECTIVES |= {"broadcast_object", "all_gather_object"}


def examine(*arguments):
    """Inside a rank: the doctor's exit status and its stdout."""
    with tempfile.TemporaryFile("w+") as out:
        os.dup2(out.fileno(), 1)
        status = doctor.main(["--backend", current_backend(), *arguments])
        out.seek(0)
        return status, out.read()


def test_a_healthy_job(backend):
    def healthy():
        if os.environ["RANK"] != "0":
            os.environ["NCCL_DEBUG_SUBSYS"] = "INIT"
        return examine("--json", "--sizes", "10", "3K", "--iterations", "2")

    (status, text), *others = run_ranks(healthy, 3, backend=backend)
    assert (status, others) == (0, [(0, "")] * 2)
    report = json.loads(text)
    assert (report["ok"], report["backend"], [facts["rank"] for facts in report["ranks"]]) == (True, backend, [0, 1, 2])
    assert report["differences"]["NCCL_DEBUG_SUBSYS"] == [
        {"value": None, "ranks": [0]},
        {"value": "INIT", "ranks": [1, 2]},
    ]
    assert "torch" not in report["differences"]
    assert {facts["gloo_interface"] for facts in report["ranks"]} == {"lo"}
    assert {check["name"]: check["failures"] for check in report["checks"]} == {name: [] for name in COLLECTIVES}
    factors = {"all_reduce": 4 / 3, "reduce_scatter": 2 / 3, "all_gather": 2 / 3, "broadcast": 1}
    assert [(row["collective"], row["bytes"]) for row in report["speed"]] == [
        (n, b) for n in factors for b in (12, 3072)
    ]
    for row in report["speed"]:
        assert row["algbw_gb_s"] == pytest.approx(row["bytes"] / row["time_us"] / 1000)
        assert row["busbw_gb_s"] == pytest.approx(row["algbw_gb_s"] * factors[row["collective"]])


def test_corrupt_data_and_differences_are_named():
    def faulty():
        broadcast = Communicator.broadcast
        if os.environ["RANK"] == "1":
            os.environ["NCCL_ALGO"] = "Ring"
            # Only long messages suffer, and only in their last byte.
            Communicator.broadcast = lambda self, flat, *rest: broadcast(self, flat, *rest).then(
                lambda: flat[1000:][-1:].add_(1)
            )
        return examine("--sizes", "1K", "--iterations", "1")

    (status, text), *others = run_ranks(faulty, 3)
    assert (status, others) == (1, [(1, "")] * 2)
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert lines[0] == "3 rank(s) on 1 host(s), launcher: environment, backend: gloo"
    assert "NCCL_ALGO DIFFERS: unset on ranks 0,2; Ring on rank 1" in lines
    assert "broadcast WRONG on rank 1: float32[262147] from rank 2" in lines and "all_reduce ok" in lines
    assert lines[-2:] == ["Ranks differ in: NCCL_ALGO.", "FAILED: wrong results from broadcast."]


def test_an_error_keeps_what_was_learnt():
    outcomes = run_ranks(lambda: examine("--json", "--sizes", f"{int(os.environ['RANK']) + 1}K"), 2)
    report = json.loads(outcomes[0][1])
    assert [status for status, _ in outcomes] == [1, 1] and not report["ok"]
    assert len(report["ranks"]) == 2 and "rank 1: lightning-coll-doctor --sizes 2048" in report["error"]


def test_alone_and_misconfigured():
    def alone():
        set_launch_variables()
        lone = examine()
        set_launch_variables(RANK="x", WORLD_SIZE=2)
        return lone, examine("--json")

    ((status, text), (bad_status, bad_text)) = run_ranks(alone, 1)[0]
    assert status == 0 and "one process alone" in text and "Speed" not in text
    assert bad_status == 1 and "RANK='x'" in json.loads(bad_text)["error"]


@pytest.mark.parametrize(
    "arguments", [["--sizes", "1T"], ["--sizes", "0"], ["--iterations", "0"], ["--timeout", "nan"]]
)
def test_a_bad_argument_is_named(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        doctor.main(arguments)
    assert f"argument {arguments[0]}: '{arguments[1]}' is not" in capsys.readouterr().err
