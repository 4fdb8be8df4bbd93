import os

# Ranks are forked from this process: it must start neither a thread pool nor CUDA.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
# Even a backward pass on the CPU would start it. A process that `with_gpus` has started finds the variable set.
if "TESTS_GIVEN_GPUS" not in os.environ:
    os.environ["TESTS_GIVEN_GPUS"] = os.environ.get("CUDA_VISIBLE_DEVICES", "all")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import lightning.pytorch  # noqa: F401
import pytest
import torch._dynamo  # noqa: F401  every optimizer imports it, which would cost each forked rank a second
from lightning.fabric.plugins.environments import MPIEnvironment

# Looking for MPI starts it, which takes a second and does not survive a fork. Tests of MPI run commands.
MPIEnvironment.detect = staticmethod(lambda: False)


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
