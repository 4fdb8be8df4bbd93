"""Layer 3: the Lightning strategy."""
