"""Layer 0: what one process can know or do alone."""
