name: bert-base
source: google-bert/bert-base-uncased
shape:
  model_type: bert
  num_hidden_layers: 12
  hidden_size: 768
  num_attention_heads: 12
  intermediate_size: 3072
