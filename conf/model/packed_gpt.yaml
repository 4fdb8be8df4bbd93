_target_: ${oc.select:lightning_package.coll,lightning_coll}.examples.gpt_lean.PackedGPT
context: 64
width: 96
layers: 2
heads: 4
dropout: 0.05
lr: 6.0e-3
warmup_steps: 50
prompt: "The "
