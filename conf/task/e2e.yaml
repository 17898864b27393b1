# @package _global_
defaults:
  - override /model: gpt2

task:
  name: e2e
  kind: generation
  public: true
  folder: e2e_nlg
  hub: {path: tuetschek/e2e_nlg, revision: refs/convert/parquet}
  eval_split: test
  columns: [meaning_representation, human_reference]
  seq_len: 100
  recipe:  # DP-BiTFiT's, which gives the rate for private full fine-tuning only
    batch_size: 1000
    epochs: 10
    delta: 8.0e-6
    max_norm: 0.1
    function: automatic
    lr: {full: 2.0e-3, bitfit: 1.0e-2, lora: 4.0e-3}
    nonprivate_lr: {full: 1.0e-4, bitfit: 2.0e-3, lora: 1.0e-3}
