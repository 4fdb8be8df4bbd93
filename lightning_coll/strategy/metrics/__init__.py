"""Exact evaluation and logged values, under a Trainer."""
