"""Fail a training job again and again, restart it on any number of ranks, and compare it with an unbroken run."""

import os

os.environ["OMP_NUM_THREADS"] = "1"  # ranks are forked from this process, so it must start no thread pool
os.environ["CUDA_VISIBLE_DEVICES"] = ""
