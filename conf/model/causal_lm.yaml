_target_: ${oc.select:lightning_package.coll,lightning_coll}.examples.finetune.CausalLM
name: distilbert/distilgpt2
lr: 5.0e-5
