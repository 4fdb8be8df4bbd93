_target_: ${oc.select:lightning_package.coll,lightning_coll}.examples.digits.Classifier
channels: 16
dropout: 0.1
lr: 0.05
