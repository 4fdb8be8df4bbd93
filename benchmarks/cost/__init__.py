"""What one rank of a large job does, counted without a cluster: ``python -m benchmarks.cost``. See docs/scaling.md."""

import os

os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"  # ranks are forked from this process
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
