import pytest

from tests.harness import has_gpu


@pytest.fixture
def backend():
    return "nccl"


@pytest.fixture(autouse=True)
def needs_cuda():
    if not has_gpu():
        pytest.skip("needs CUDA")
