# @package _global_
defaults:
  - override /model: roberta-base

task:
  name: qqp
  kind: sentences
  public: true
  folder: qqp
  hub: {path: nyu-mll/glue, name: qqp}
  eval_split: validation
  columns: [question1, question2]
  label: label
  classes: 2
  template: "{0}{mask}, {1}"
  label_words: ["no", "yes"]
  seq_len: 256
  recipe:  # DP-BiTFiT's, with δ = 1 / (2 · examples); it gives no rate for LoRA
    batch_size: 6000
    epochs: 18
    max_norm: 0.1
    function: automatic
    schedule: linear
    lr: {full: 5.0e-4, bitfit: 5.0e-3, lora: 2.0e-3}
    nonprivate_lr: {full: 5.0e-5, bitfit: 1.0e-3, lora: 5.0e-4}
