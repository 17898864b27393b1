# @package _global_
# The user's own data, at task.path.
defaults:
  - override /model: vit-base

task:
  name: images
  kind: images
  eval_split: test
  recipe:
    epochs: 3
    max_norm: 1.0
    function: automatic
    lr: {full: 5.0e-4, bitfit: 5.0e-3, lora: 2.0e-3, last-layer: 5.0e-3}
    nonprivate_lr: {full: 5.0e-5, bitfit: 1.0e-3, lora: 5.0e-4, last-layer: 5.0e-3}
