# @package _global_
# Every tuning with every noise, on one task.
common:
  digits: job=train task=digits image_size=8 batch_size=128 steps=44 privacy.epsilon=3
  tunings: tuning=full,lora,adapter,compacter,bitfit,last-layer
  noises: noise=gaussian,lmo,bsr,aof,toeplitz,bisr,blt
quick:
  minutes: 1.5
  sweeps:
    - ${common.digits} tuning=full,lora,bitfit noise=gaussian,lmo,bsr
standard:
  minutes: 15
  sweeps:
    - ${common.digits} ${common.tunings} ${common.noises}
    - job=train task=sst2 model=distilroberta mech=bitfit noise=gaussian,bsr privacy.epsilon=1 task.train_examples=4000 batch_size=250 epochs=2 precision=bf16
paper:
  minutes: 200
  sweeps:
    - job=train task=sst2 model=roberta-base precision=bf16 privacy.epsilon=3 ${common.tunings} ${common.noises}
