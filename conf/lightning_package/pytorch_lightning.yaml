# For a model and data that import pytorch_lightning. The other groups' targets begin with these.
lightning: pytorch_lightning
coll: lightning_coll.pytorch_lightning
