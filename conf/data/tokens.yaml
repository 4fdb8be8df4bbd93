_target_: ${oc.select:lightning_package.coll,lightning_coll}.examples.finetune.TokenData
path: null # a text file; default: Python's own manual
encoding: null # default: UTF-8
tokenizer: ${oc.select:model.name,distilbert/distilgpt2}
context: 64
batch_size: 2
val_windows: 16
