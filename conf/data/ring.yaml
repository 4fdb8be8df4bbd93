_target_: lightning_coll.examples.gan.RingData
batch_size: 64
