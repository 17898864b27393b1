# @package _global_
# Pretrained image models on CIFAR and CelebA.
common:
  small: job=train task=cifar10 model=resnet18 image_size=64 task.train_examples=2000 task.eval_examples=1000 batch_size=250 epochs=2
  few: tuning=last-layer,bitfit
  full: tuning=full optimizer.lr=2e-3  # at the recipe's rate, 16 steps are too few for the new classifier
  tunings: tuning=last-layer,bitfit,full
quick:
  minutes: 1.2
  sweeps:
    - ${common.small} ${common.few}
    - ${common.small} ${common.full}
standard:
  minutes: 4
  sweeps:
    - ${common.small} ${common.few} seed=1,2
    - ${common.small} ${common.full} seed=1,2
    - ${common.small} ${common.few} task=cifar100
    - ${common.small} ${common.full} task=cifar100
paper:
  minutes: 700
  sweeps:
    - job=train task=cifar10,cifar100 model=vit-large precision=bf16 ${common.tunings} privacy.epsilon=1,2,4,8
    - job=train task=cifar10 model=vit-base precision=bf16 tuning=bitfit,full privacy.epsilon=2
    - job=train task=celeba model=resnet18 model.batch_norm=group precision=bf16 ${common.tunings},bitfit-add
