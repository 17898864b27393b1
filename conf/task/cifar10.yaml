# @package _global_
defaults:
  - override /model: vit-base

task:
  name: cifar10
  kind: images
  public: true
  folder: cifar10
  hub: {path: uoft-cs/cifar10}
  eval_split: test
  columns: [img]
  label: label
  classes: 10
  recipe:  # DP-BiTFiT's, which gives the rates for private full fine-tuning and BiTFiT only
    batch_size: 1000
    epochs: 3
    delta: 1.0e-5
    max_norm: 1.0
    function: automatic
    lr: {full: 5.0e-4, bitfit: 5.0e-3, lora: 2.0e-3, last-layer: 5.0e-3}
    nonprivate_lr: {full: 5.0e-5, bitfit: 1.0e-3, lora: 5.0e-4, last-layer: 5.0e-3}
