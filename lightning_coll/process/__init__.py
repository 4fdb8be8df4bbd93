"""This process alone: its place in the job, its device, CPUs, determinism and logs."""
