"""Reporting and policy on top of the strategy."""
