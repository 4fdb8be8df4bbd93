# The same bits on every world size up to micro_batches_per_step.
defaults:
  - /coll_strategy@_here_
  - _self_

grad_sync: reduce_scatter
deterministic: invariant
micro_batches_per_step: 8
