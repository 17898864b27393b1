# @package _global_
# The user's own data, at task.path.
defaults:
  - override /model: roberta-base

task:
  name: text
  kind: sentences
  eval_split: test
  head: true
  seq_len: 256
  recipe:
    epochs: 3
    max_norm: 0.1
    function: automatic
    schedule: linear
    lr: {full: 5.0e-4, bitfit: 5.0e-3, lora: 2.0e-3}
    nonprivate_lr: {full: 5.0e-5, bitfit: 1.0e-3, lora: 5.0e-4}
