# What `lightning-coll` runs when it is given no config of yours.
defaults:
  - lightning_coll
  - _self_
  - override recipe: gpt
