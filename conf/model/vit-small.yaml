name: vit-small
source: facebook/deit-small-patch16-224
shape:
  model_type: vit
  num_hidden_layers: 12
  hidden_size: 384
  num_attention_heads: 6
  intermediate_size: 1536
