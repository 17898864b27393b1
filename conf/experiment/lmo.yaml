# @package _global_
# LMO-DP's analyses, and training at equal true ε. The released set labelled 0.3 has a noise multiplier of 1.14,
# and the paper sets it against Gaussian noise of 22.73.
common:
  released: noise=lmo noise.released=0.3
  equal: noise=lmo,gaussian privacy.noise_multiplier=1.14
  baseline: noise=gaussian privacy.noise_multiplier=22.73
  digits: job=train task=digits image_size=8 privacy.delta=1e-10 batch_size=128 steps=100 eval_every=10
  small: job=train task=sst2 model=distilroberta tuning=bitfit precision=bf16 privacy.delta=1e-10 batch_size=256 steps=16 eval_every=4 seed=0,1,2
  brief: job=train task=sst2 model=distilroberta tuning=bitfit privacy.delta=1e-10 batch_size=128 steps=9 eval_every=3
  paper: job=train clipping.function=abadi privacy.max_norm=1 privacy.delta=1e-10 precision=bf16
  glue: ${common.paper} task=sst2,qnli,qqp,mnli model=bert-base,bert-large,roberta-base,roberta-large task.head=true batch_size=2048 epochs=6 optimizer.lr=5e-4 eval_every=16
  large: ${common.glue} task=sst2 model=roberta-large
  e2e: ${common.paper} task=e2e model=gpt2 batch_size=1024 privacy.delta=8e-6
quick:
  minutes: 1
  sweeps:
    - job=lmo
    - ${common.digits} ${common.released}
    - ${common.digits} ${common.equal}
    - ${common.digits} ${common.baseline}
    - ${common.digits} mech=nonprivate
standard:
  minutes: 45
  sweeps:
    - ${common.digits} ${common.released} seed=1,2
    - ${common.digits} ${common.equal} seed=1,2
    - ${common.small} ${common.released}
    - ${common.small} noise=lmo,gaussian privacy.noise_multiplier=1.139835085721401
    - ${common.brief} ${common.released}
    - ${common.brief} noise=gaussian privacy.noise_multiplier=1.14,22.73
    - ${common.brief} mech=nonprivate
    - ${common.brief} steps=32 eval_every=16 noise=lmo privacy.epsilon=0.16
    - ${common.brief} steps=32 eval_every=16 noise=gaussian privacy.epsilon=1.4
    - task=sst2 model=distilroberta task.head=true mech=lora noise=lmo noise.released=3 batch_size=256 steps=1 precision=bf16
    - task=sst2 model=distilroberta task.head=true mech=lmo noise.released=3 batch_size=256 steps=1
paper:
  minutes: 3000
  sweeps:
    - job=lmo
    - ${common.glue} ${common.released}
    - ${common.glue} noise=gaussian privacy.noise_multiplier=1.14,22.73
    - ${common.large} mech=nonprivate optimizer.lr=1e-5
    - ${common.large} noise=lmo privacy.epsilon=0.16,0.3
    - ${common.large} noise=gaussian privacy.epsilon=1.4
    - ${common.e2e} noise=lmo,gaussian privacy.epsilon=0.2
    - job=train task=sst2 model=llama2-7b precision=bf16 tuning=lora noise=lmo,gaussian privacy.epsilon=1
    - job=train task=cifar10 model=convnet precision=bf16 noise=lmo,gaussian privacy.epsilon=9 eval_every=100
