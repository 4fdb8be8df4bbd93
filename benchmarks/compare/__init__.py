"""Our strategy beside its peers: ``python -m benchmarks.compare``. docs/benchmarks.md has the method."""

import os

# Ranks are forked from this process: it must start neither a thread pool nor CUDA.
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
