_target_: lightning_coll.examples.digits.Classifier
channels: 16
dropout: 0.1
lr: 0.05
