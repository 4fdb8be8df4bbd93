# Two ranks over gloo, even where there are GPUs.
defaults:
  - default
  - _self_

accelerator: cpu
devices: 2
