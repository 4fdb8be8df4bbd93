_target_: lightning_coll.examples.finetune.TokenData
path: null # a text file; default: Python's own manual
encoding: null # default: detected
tokenizer: ${oc.select:model.name,distilbert/distilgpt2}
context: 64
batch_size: 2
val_windows: 16
