name: bert-large
source: google-bert/bert-large-uncased
shape:
  model_type: bert
  num_hidden_layers: 24
  hidden_size: 1024
  num_attention_heads: 16
  intermediate_size: 4096
