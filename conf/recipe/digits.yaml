# @package _global_
defaults:
  - override /model: digits
  - override /data: digits

default_steps: 200
trainer:
  log_every_n_steps: 5
