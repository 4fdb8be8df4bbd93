# Gradients go through torch's own wrapper.
defaults:
  - /coll_strategy@_here_
  - _self_

grad_sync: torch_ddp
