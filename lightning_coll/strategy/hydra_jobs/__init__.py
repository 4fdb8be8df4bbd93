"""Hydra jobs, under a Trainer."""
