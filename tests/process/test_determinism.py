import os
import sys
import types
from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import seed_everything

from lightning_coll import ConfigError, set_deterministic
from lightning_coll.engines.parallel.digest import tree_digest
from lightning_coll.process import determinism
from tests.harness import make_trainer, run_ranks
from tests.process.models import Tiny

VARIABLES = ("CUBLAS_WORKSPACE_CONFIG", "NCCL_ALGO", "HCCL_DETERMINISTIC")
OFF = (False, False, False, None, None, None)
ON = (True, False, True, ":4096:8", "Ring", None)
WARN = (True, True, True, ":4096:8", "Ring", None)


def switches(module=None):
    return (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.backends.cudnn.deterministic,
        *map(os.environ.get, VARIABLES),
    )


@pytest.fixture(autouse=True)
def untouched(monkeypatch):
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(determinism, "_requested", None)
    monkeypatch.setattr(determinism, "_displaced", ExitStack())
    yield
    torch.use_deterministic_algorithms(False)
    torch.backends.cudnn.deterministic = torch.backends.cudnn.benchmark = False


def unsafe_operation():
    torch.zeros(2).put_(torch.tensor([0, 0]), torch.tensor([1.0, 2.0]))


def test_each_mode_switches_everything(caplog):
    torch.backends.cudnn.benchmark = True
    for _ in range(2):
        set_deterministic()
    assert switches() == ON and not torch.backends.cudnn.benchmark
    with pytest.raises(RuntimeError, match="does not have a deterministic implementation"):
        unsafe_operation()
    set_deterministic("warn")
    assert switches() == WARN
    with pytest.warns(UserWarning, match="does not have a deterministic implementation"):
        unsafe_operation()
    set_deterministic(False)
    assert switches() == OFF
    assert not caplog.records


@pytest.mark.parametrize(
    ("name", "found", "mode", "backend", "used"),
    [
        ("NCCL_ALGO", "Tree", True, None, "Ring"),
        ("NCCL_ALGO", "^NVLS", True, None, "^NVLS"),
        ("NCCL_ALGO", "RING", "warn", None, "RING"),
        ("CUBLAS_WORKSPACE_CONFIG", ":0:0", True, None, ":4096:8"),
        ("CUBLAS_WORKSPACE_CONFIG", ":16:8", True, None, ":16:8"),
        ("HCCL_DETERMINISTIC", "false", True, "hccl", "true"),
        ("HCCL_DETERMINISTIC", "strict", True, "hccl", "strict"),
        ("HCCL_DETERMINISTIC", "true", False, "hccl", "false"),
        ("HCCL_DETERMINISTIC", "false", True, "nccl", "false"),
    ],
)
def test_a_conflicting_variable_gets_one_warning_with_both_values(caplog, name, found, mode, backend, used):
    os.environ[name] = found
    for _ in range(2):
        set_deterministic(mode, backend=backend)
    assert os.environ[name] == used
    expected = f"{name}={found} conflicts with deterministic={mode!r}; using {name}={used}."
    assert [(r.levelname, r.getMessage()) for r in caplog.records] == ([] if found == used else [("WARNING", expected)])


def test_turning_it_off_gives_back_the_users_variable():
    os.environ["NCCL_ALGO"] = "Tree"
    set_deterministic(True)
    set_deterministic(False)
    assert switches() == (False, False, False, None, "Tree", None)


def test_hccl_is_the_default_where_torch_npu_is_loaded(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", types.ModuleType("torch_npu"))
    set_deterministic()
    assert switches() == (True, False, True, None, None, "true")


@pytest.mark.parametrize("mode", [None, 1, "yes", "invariant"])
def test_bad_modes(mode):
    with pytest.raises(ConfigError, match="expected True, False or 'warn'"):
        set_deterministic(mode)
    assert switches() == OFF


def test_the_option_holds_from_before_the_group_until_teardown():
    def run():
        build, at_connection, seen = dist.init_process_group, [], []
        dist.init_process_group = lambda *args, **kwargs: at_connection.append(switches()) or build(*args, **kwargs)
        for mode in (True, "warn", None):
            module = Tiny(switches)
            make_trainer({"deterministic": mode}, max_steps=1).fit(module)
            seen += [*module.seen, switches()]
        torch.use_deterministic_algorithms(True)
        for mode in (None, False):
            module = Tiny(switches)
            make_trainer({"deterministic": mode}, max_steps=1).fit(module)
            seen.append(module.seen[0][0])
        return at_connection, seen

    assert run_ranks(run, 2) == [([ON], [ON, OFF, WARN, OFF, OFF, OFF, True, False])] * 2


def test_once_connected_a_repeat_is_fine_and_a_change_is_an_error():
    def try_each(module):
        set_deterministic(True)
        for mode in (False, "warn"):
            with pytest.raises(ConfigError, match=rf"Rank {module.global_rank}: set_deterministic.* comes too late"):
                set_deterministic(mode)
        return switches()

    def run():
        module = Tiny(try_each)
        make_trainer({"deterministic": True}, max_steps=1).fit(module)
        return [*module.seen, try_each(module)]  # the group that is left was built in this mode

    def too_late():
        make_trainer(max_steps=1).fit(Tiny())
        set_deterministic(False)
        with pytest.raises(ConfigError, match="comes too late"):
            set_deterministic(True)
        return switches()

    assert run_ranks(run, 2) == [[ON, ON]] * 2
    assert run_ranks(too_late, 1) == [OFF]


@pytest.mark.parametrize("first", [None, True])
def test_the_option_is_too_late_for_a_nccl_group_built_without_it(first):
    def run():
        # Only this module is told that the group is NCCL's.
        determinism.dist = types.SimpleNamespace(**{**vars(dist), "get_backend": lambda: "nccl"})
        make_trainer({"deterministic": first}, max_steps=1).fit(Tiny())
        try:
            make_trainer({"deterministic": True}, max_steps=1).fit(Tiny())
        except ConfigError as error:
            return str(error)

    for message in run_ranks(run, 2):
        assert message is None if first else "was built without NCCL_ALGO=Ring" in message


def test_conflicts_with_the_trainers_arguments():
    def refused(ours, **theirs):
        try:
            make_trainer({"deterministic": ours}, **theirs)
        except ConfigError as error:
            return str(error).split(",")[0].split(". ")[0]

    def run():
        for ours, theirs in [(True, False), (False, True), (True, "warn"), ("warn", True)]:
            expected = f"CollStrategy(deterministic={ours!r}) conflicts with Trainer(deterministic={theirs!r})"
            assert refused(ours, deterministic=theirs) == expected
        for ours, theirs in [(True, True), (True, None), (None, True), (False, False), ("warn", "warn")]:
            assert refused(ours, deterministic=theirs) is None
        assert "Trainer(benchmark=True)" in refused(True, benchmark=True)
        assert refused(False, benchmark=True) is None
        invariant = {"deterministic": "invariant", "micro_batches_per_step": 2}
        make_trainer(invariant, deterministic=True)
        with pytest.raises(ConfigError, match=r"'invariant'.* conflicts with Trainer"):
            make_trainer(invariant, deterministic=False)
        set_deterministic(True)
        assert refused(None, deterministic=False).startswith("set_deterministic(True) conflicts")

    run_ranks(run, 1)


@pytest.mark.parametrize("grad_sync", ["all_reduce", "reduce_scatter"])
def test_two_launches_give_equal_bits(backend, grad_sync):
    def run(seeds):
        digests = []
        for seed in seeds:
            module = Tiny(dropout=0.5)
            seed_everything(seed)
            make_trainer({"deterministic": True, "grad_sync": grad_sync}, max_steps=5).fit(module)
            digests.append(tree_digest(module.state_dict()))
        return digests

    first, other_seed = run_ranks(run, 3, [1, 2], backend=backend)[0]
    assert run_ranks(run, 3, [1], backend=backend) == [[first]] * 3
    assert first != other_seed
