"""Exact resume, under a Trainer."""
