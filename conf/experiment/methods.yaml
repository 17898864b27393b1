# @package _global_
# Every method on the same work, and across model sizes at each one's largest batch.
common:
  all: mech=persample,ghost,full,lora,adapter,bitfit
  sizes: mech=persample,ghost,full,bitfit batch_size=max
quick:
  minutes: 2
  sweeps:
    - ${common.all} model=distilroberta batch_size=8 seq_len=64 steps=3
standard:
  minutes: 15
  sweeps:
    - ${common.sizes} model=resnet18,resnet50 model.batch_norm=group image_size=128 memory_limit_gib=1.6 steps=2
    - model=gpt2-large mech=bitfit
paper:
  minutes: 120
  sweeps:
    - ${common.all} model=roberta-large task=qqp,mnli batch_size=20 precision=bf16
    - ${common.sizes} model=gpt2,gpt2-medium,gpt2-large seq_len=100 precision=bf16
    - ${common.sizes} model=resnet50,resnet101,resnet152 model.batch_norm=group image_size=512 precision=bf16
