"""Process groups, what differs between backends, the control channel and the record of calls in flight."""
