_target_: ${oc.select:lightning_package.coll,lightning_coll}.examples.text.TextData
path: null # a text file; default: Python's own manual
encoding: null # default: UTF-8
context: ${oc.select:model.context,64}
batch_size: 16
val_windows: 512
num_workers: 0
