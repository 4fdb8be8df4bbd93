_target_: ${oc.select:lightning_package.coll,lightning_coll}.examples.digits.DigitsData
batch_size: 16
noise: 0.1
num_workers: 0
