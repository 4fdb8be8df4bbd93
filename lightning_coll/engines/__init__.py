"""Layer 2: the machinery behind the strategy. Nothing here imports Lightning."""
