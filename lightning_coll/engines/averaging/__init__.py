"""A moving average of the weights, of which each rank keeps a share."""
