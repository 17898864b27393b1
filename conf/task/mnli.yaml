# @package _global_
defaults:
  - override /model: roberta-base

task:
  name: mnli
  kind: sentences
  public: true
  folder: mnli
  hub: {path: nyu-mll/glue, name: mnli}
  eval_split: validation_matched
  columns: [premise, hypothesis]
  label: label
  classes: 3
  template: "{0}?{mask}, {1}"
  label_words: ["yes", maybe, "no"]
  seq_len: 256
  recipe:  # DP-BiTFiT's, with δ = 1 / (2 · examples); it gives no rate for LoRA
    batch_size: 6000
    epochs: 18
    max_norm: 0.1
    function: automatic
    schedule: linear
    lr: {full: 5.0e-4, bitfit: 5.0e-3, lora: 2.0e-3}
    nonprivate_lr: {full: 5.0e-5, bitfit: 1.0e-3, lora: 5.0e-4}
