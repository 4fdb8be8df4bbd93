# Saves at the end of each epoch, and when the job is stopped.
defaults:
  - /coll_checkpoint@checkpoint
  - _self_

checkpoint:
  dirpath: ${hydra:runtime.output_dir}/checkpoints
  save_last: true
