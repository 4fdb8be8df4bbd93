# @package _global_
defaults:
  - override /model: gan
  - override /data: ring

default_steps: 2000 # each batch makes two
monitor: val_distance
