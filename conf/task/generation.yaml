# @package _global_
# The user's own data, at task.path.
defaults:
  - override /model: gpt2

task:
  name: generation
  kind: generation
  eval_split: test
  seq_len: 256
  recipe:
    epochs: 10
    max_norm: 0.1
    function: automatic
    lr: {full: 2.0e-3, bitfit: 1.0e-2, lora: 4.0e-3}
    nonprivate_lr: {full: 1.0e-4, bitfit: 2.0e-3, lora: 1.0e-3}
