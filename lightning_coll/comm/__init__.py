"""Layer 1: backend differences, the control channel and the record of calls in flight."""
