name: vit-base
source: google/vit-base-patch16-224
shape:
  model_type: vit
  num_hidden_layers: 12
  hidden_size: 768
  num_attention_heads: 12
  intermediate_size: 3072
