"""Checkpoint files, under a Trainer."""
