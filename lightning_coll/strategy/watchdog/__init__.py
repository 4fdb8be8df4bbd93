"""Hangs and failures, under a Trainer."""
