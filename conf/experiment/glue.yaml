# @package _global_
# Accuracy on GLUE at ε = 8; which biases matter; a model without biases; weaker pretraining.
common:
  small: job=train task=sst2 model=distilroberta task.train_examples=1024 batch_size=128 epochs=1
  # At the recipe's rate, eight steps overshoot by more than the choice of biases matters.
  gentle: ${common.small} task.train_examples=1000 batch_size=125 optimizer.lr=1e-3
  paper: job=train task=sst2,qnli,qqp,mnli model=roberta-base,roberta-large precision=bf16
  subsets: mech=bitfit tuning.biases=attention,mlp,norm tuning.random_control=false,true
quick:
  minutes: 3
  sweeps:
    - ${common.small} mech=full,lora,bitfit
standard:
  minutes: 240
  sweeps:
    - ${common.gentle} ${common.subsets}
    - ${common.gentle} mech=bitfit
    - ${common.small} mech=full,bitfit model.pretrained=false
    - ${common.small} mech=lora,bitfit model=llama
    - ${common.small} mech=full,lora,bitfit seed=1,2
    - ${common.small} mech=full,bitfit task=qnli,qqp,mnli task.eval_examples=500
    - ${common.small} mech=full,bitfit model=roberta-base
    - job=train task=sst2 model=roberta-base mech=bitfit precision=bf16 eval_every=25
paper:
  minutes: 3000
  sweeps:
    - ${common.paper} mech=nonprivate,full,lora,adapter,bitfit
    - ${common.paper} mech=nonprivate tuning=bitfit
    - job=train task=sst2 model=roberta-base precision=bf16 ${common.subsets} seed=0,1,2
    - job=train task=sst2 model=bert-base,distilroberta,llama precision=bf16 mech=full,bitfit
    - job=train task=sst2 model=llama2-7b precision=bf16 mech=lora,bitfit
