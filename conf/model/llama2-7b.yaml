name: llama2-7b
source: meta-llama/Llama-2-7b-hf  # gated: accept its licence on the hub, and log in
shape:
  model_type: llama
  num_hidden_layers: 32
  hidden_size: 4096
  num_attention_heads: 32
  intermediate_size: 11008
  vocab_size: 32000
  max_position_embeddings: 4096
  rms_norm_eps: 1.0e-5
recipe:  # our choice, for mech=lora on one GPU of 80 GB; LMO-DP's paper gives none
  batch_size: 512
  epochs: 3
  schedule: linear
  lr: {full: 1.0e-4, bitfit: 1.0e-3, lora: 1.0e-3}
  nonprivate_lr: {full: 2.0e-5, bitfit: 2.0e-4, lora: 2.0e-4}
