name: convnet
library: dpbench
image_size: 32
recipe:  # it trains from scratch, so the tasks' fine-tuning recipes do not apply
  batch_size: 500
  epochs: 10
  schedule: linear
  lr: {full: 3.0e-3}
  nonprivate_lr: {full: 2.0e-3}
