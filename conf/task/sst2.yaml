# @package _global_
defaults:
  - override /model: roberta-base

task:
  name: sst2
  kind: sentences
  public: true
  folder: sst2
  hub: {path: nyu-mll/glue, name: sst2}
  eval_split: validation
  columns: [sentence]
  label: label
  classes: 2
  template: "{0} It was{mask}."
  label_words: [terrible, great]
  seq_len: 256
  recipe:  # DP-BiTFiT's, with δ = 1 / (2 · examples); it gives no rate for LoRA
    batch_size: 1000
    epochs: 3
    max_norm: 0.1
    function: automatic
    schedule: linear
    dropout: false  # our choice: clipping would spend part of each example's norm on the mask's noise
    lr: {full: 5.0e-4, bitfit: 5.0e-3, lora: 2.0e-3}
    nonprivate_lr: {full: 5.0e-5, bitfit: 1.0e-3, lora: 5.0e-4}
