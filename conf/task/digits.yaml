# @package _global_
# Handwritten digits of 8 × 8 pixels. They come with scikit-learn, so this trains offline.
defaults:
  - override /model: convnet

task:
  name: digits
  kind: images
  public: true
  eval_split: test
  columns: [img]
  label: label
  classes: 10
  recipe:
    batch_size: 256
    epochs: 10
    delta: 1.0e-5
    max_norm: 1.0
    function: automatic
    lr: {full: 5.0e-4, bitfit: 5.0e-3, lora: 2.0e-3, last-layer: 5.0e-3}
    nonprivate_lr: {full: 5.0e-5, bitfit: 1.0e-3, lora: 5.0e-4, last-layer: 5.0e-3}
