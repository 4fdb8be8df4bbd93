"""Exact evaluation and metrics: each rank's share of the data, and the reduction of what the ranks found."""
