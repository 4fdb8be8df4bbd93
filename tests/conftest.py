import functools
import gc
import importlib
import os

# Ranks are forked from this process: it must start neither a thread pool nor CUDA.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
# Even a backward pass on the CPU would start it. A process that `with_gpus` has started finds the variable set.
if "TESTS_GIVEN_GPUS" not in os.environ:
    os.environ["TESTS_GIVEN_GPUS"] = os.environ.get("CUDA_VISIBLE_DEVICES", "all")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

if os.environ.get("TESTS_PACKAGE") == "pytorch_lightning":
    importlib.import_module("tests.twins").redirect_test_imports()

import lightning.pytorch  # noqa: F401
import pytest
import torch._dynamo  # every optimizer imports it, which would cost each forked rank a second
import torch.distributed.algorithms.ddp_comm_hooks
from lightning.fabric.plugins.environments import MPIEnvironment
from lightning.fabric.utilities import registry

from lightning_coll.process.fingerprint import take_fingerprint

# Looking for MPI starts it, which takes a second and does not survive a fork. Tests of MPI run commands.
MPIEnvironment.detect = staticmethod(lambda: False)

# Read the installed packages' metadata once, and not for each Trainer of each rank.
registry.entry_points = functools.cache(registry.entry_points)
registry.entry_points(group="lightning.pytorch.callbacks_factory")
take_fingerprint(torch.device("cpu"))
gc.freeze()


@pytest.fixture(params=["gloo", "strict"])
def backend(request):
    """A test that takes this runs on each CPU backend; tests/gpu runs it again on NCCL."""
    return request.param


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test runs in its own folder and leaves the environment as it was."""
    monkeypatch.chdir(tmp_path)
    environment = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(environment)
