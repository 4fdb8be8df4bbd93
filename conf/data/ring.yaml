_target_: ${oc.select:lightning_package.coll,lightning_coll}.examples.gan.RingData
batch_size: 64
