defaults:
  - gpt
  - _self_

_target_: ${oc.select:lightning_package.coll,lightning_coll}.examples.gpt_lean.PackedGPT
