"""Makes the processes of one Hydra job agree on their config, their folder and the time."""
