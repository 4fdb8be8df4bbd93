# @package _global_
# The same run in float32: trainer.precision=32-true strategy.master_weights=false
defaults:
  - /callbacks/sharded_ema@callbacks
  - override /model: packed_gpt
  - override /data: documents
  - override /strategy: reduce_scatter

default_steps: 300
strategy:
  master_weights: true
  whole_tensor_optimizers: [MuonAdamW]
  loss_weight_key: tokens
  uneven_data: use_all
callbacks:
  sharded_ema:
    decay: 0.95
trainer:
  precision: bf16-true
  accumulate_grad_batches: 2
  gradient_clip_val: 1.0
