# @package _global_
defaults:
  - override /model: gpt
  - override /data: text

default_steps: 600
