# All GPUs, in mixed precision.
defaults:
  - default
  - _self_

accelerator: cuda
precision: bf16-mixed
