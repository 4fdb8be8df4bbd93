_target_: ${oc.select:lightning_package.coll,lightning_coll}.examples.documents.DocumentData
path: null # a text file, whose paragraphs are the documents; default: Python's own manual
encoding: null # default: UTF-8
context: ${oc.select:model.context,64}
batch_size: 8
shard_bytes: 16384 # ranks take whole shards
val_bytes: 32768
num_workers: 0
