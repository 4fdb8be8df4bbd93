"""Stop signals, and the requeue of a job."""
