"""What a checkpoint needs besides weights, so that a resumed run is the same run."""
