# Gradients and optimizer state are sharded (ZeRO-2).
defaults:
  - /coll_strategy@_here_
  - _self_

grad_sync: reduce_scatter
