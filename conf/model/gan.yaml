_target_: ${oc.select:lightning_package.coll,lightning_coll}.examples.gan.GAN
width: 64
lr: 1.0e-3
