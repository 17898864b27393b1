name: roberta-large
source: FacebookAI/roberta-large
shape:
  model_type: roberta
  num_hidden_layers: 24
  hidden_size: 1024
  num_attention_heads: 16
  intermediate_size: 4096
  vocab_size: 50265
  max_position_embeddings: 514
  type_vocab_size: 1
  layer_norm_eps: 1.0e-5
