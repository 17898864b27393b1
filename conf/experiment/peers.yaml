# @package _global_
# dpbench against Opacus and fastDP. A peer that is not installed, or that refuses a model, is recorded as failed.
common:
  all: steps=2 engine=dpbench,opacus,opacus-ghost,fastdp
  tunings: mech=full,lora,bitfit
  sst2: steps=2 task=sst2 model=distilroberta task.head=true
  e2e: steps=2 task=e2e model=distilgpt2
quick:
  minutes: 1
  sweeps:
    - ${common.all} model=convnet batch_size=256
standard:
  minutes: 120
  sweeps:
    - ${common.all},torch ${common.tunings} model=distilgpt2 batch_size=4 seq_len=64
    - ${common.all} ${common.tunings} model=distilroberta batch_size=16 seq_len=16
    - ${common.all} model=distilroberta batch_size=16 seq_len=16 precision=bf16
    - steps=7 model=distilroberta mech=lora,bitfit engine=dpbench,opacus,fastdp batch_size=16 seq_len=16 precision=bf16
    - ${common.all} ${common.tunings} model=llama model.shape.num_hidden_layers=2 model.shape.vocab_size=8192 batch_size=2 seq_len=1024
    - ${common.all} ${common.tunings} model=vit-small batch_size=4 image_size=224
    - ${common.all} model=vit-small batch_size=64 image_size=32
    - ${common.all} model=convnet batch_size=256 precision=bf16
    - ${common.all} model=resnet18 model.batch_norm=group mech=full,bitfit batch_size=8 image_size=224 precision=fp32,bf16
    - ${common.sst2} ${common.tunings} engine=dpbench,fastdp batch_size=64
    - ${common.sst2} ${common.tunings} engine=fastdp peer_sorts=true batch_size=64
    - ${common.sst2} mech=lora engine=opacus peer_sorts=false,true batch_size=64
    - ${common.e2e} ${common.tunings} engine=dpbench,fastdp batch_size=32
    - ${common.e2e} ${common.tunings} engine=fastdp peer_sorts=true batch_size=32
    - ${common.sst2} ${common.tunings} batch_size=256
paper:
  minutes: 6
  sweeps:
    - task=sst2 model=roberta-base task.head=true ${common.tunings} engine=dpbench,fastdp batch_size=1000 precision=bf16 steps=5
    - task=e2e model=gpt2 ${common.tunings} engine=dpbench,fastdp batch_size=1000 precision=bf16 steps=5
