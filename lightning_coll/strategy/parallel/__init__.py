"""Connects the data-parallel core to the Trainer."""
