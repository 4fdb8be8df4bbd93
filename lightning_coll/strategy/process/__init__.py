"""This rank's process and its connection, under a Trainer."""
