# @package _global_
defaults:
  - override /model: causal_lm
  - override /data: tokens
  - override /strategy: reduce_scatter

default_steps: 20
trainer:
  gradient_clip_val: 1.0
  log_every_n_steps: 5
