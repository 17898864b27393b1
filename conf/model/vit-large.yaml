name: vit-large
source: google/vit-large-patch16-224
shape:
  model_type: vit
  num_hidden_layers: 24
  hidden_size: 1024
  num_attention_heads: 16
  intermediate_size: 4096
