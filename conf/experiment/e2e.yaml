# @package _global_
# Table-to-text generation at ε = 8.
common:
  paper: job=train task=e2e model=gpt2,gpt2-medium,gpt2-large precision=bf16
standard:
  minutes: 5
  sweeps:
    - job=train task=e2e model=distilgpt2 mech=bitfit precision=bf16 batch_size=64 steps=10 task.eval_examples=100
paper:
  minutes: 900
  sweeps:
    - ${common.paper} mech=nonprivate,full,lora,bitfit seed=0,1,2
    - ${common.paper} mech=nonprivate tuning=bitfit
