"""The agreed stop on a signal, under a Trainer."""
