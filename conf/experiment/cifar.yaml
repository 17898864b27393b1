# @package _global_
# The ConvNet on CIFAR-10 from scratch at ε = 9, by our recipe and by that of BSR's authors' notebook.
common:
  ours: job=train task=cifar10 model=convnet privacy.epsilon=9
  small: ${common.ours} task.train_examples=5000 task.eval_examples=2000 batch_size=100 epochs=1
  amplified: precision=bf16 mech=nonprivate,full,bsr,aof,bisr
  fixed: precision=bf16 noise=identity,bsr,aof,bisr noise.sampler=fixed
  # Its rates are multiplied by 1 − β here, and its weight decay of α = 0.9999 is given as SGD's.
  notebook: >-
    ${common.ours} precision=bf16 task.train_examples=40000 task.augmentations=1 batch_size=512 epochs=10 privacy.max_norm=10
    clipping.function=abadi optimizer.schedule=constant noise.sampler=fixed
  dpsgd: ${common.notebook} noise=identity optimizer.lr=0.01 optimizer.weight_decay=0.001
  bsr: ${common.notebook} noise=bsr noise.bands=4 optimizer.lr=0.02 optimizer.weight_decay=0.0005
  bisr: ${common.notebook} noise=bisr noise.bands=4 optimizer.lr=0.07 optimizer.weight_decay=0.000143
quick:
  minutes: 1.2
  sweeps:
    - ${common.small} noise=identity,bsr,aof noise.sampler=fixed
    - ${common.small} mech=nonprivate
standard:
  minutes: 100
  sweeps:
    - ${common.ours} epochs=1 ${common.amplified}
    - ${common.ours} epochs=1 ${common.fixed}
    - ${common.ours} precision=bf16 mech=bisr
    - ${common.ours} precision=bf16 noise=bisr noise.sampler=fixed
paper:
  minutes: 30
  sweeps:
    - ${common.ours} ${common.amplified} seed=0,1,2,3,4
    - ${common.ours} ${common.fixed} seed=0,1,2,3,4
    - ${common.dpsgd}
    - ${common.bsr}
    - ${common.bisr}
