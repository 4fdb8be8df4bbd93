"""Sample order, random streams and accumulation, under a Trainer."""
