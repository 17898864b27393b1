# @package _global_
# The cost of privacy and the lead over the peers on one GPU. It needs no download.
common:
  work: device=cuda precision=bf16 mech=full,lora,bitfit batch_size=256 seq_len=100 steps=7
paper:
  minutes: 7
  sweeps:
    - ${common.work} model=gpt2,roberta-large engine=dpbench,fastdp
    - ${common.work} model=gpt2 mech=lora,bitfit engine=opacus
    - ${common.work} model=roberta-large mech=full engine=opacus-ghost
