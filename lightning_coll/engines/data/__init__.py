"""Sample order and random streams."""
