_target_: lightning_coll.examples.finetune.CausalLM
name: distilbert/distilgpt2
lr: 5.0e-5
