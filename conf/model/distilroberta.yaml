name: distilroberta
source: distilbert/distilroberta-base
shape:
  model_type: roberta
  num_hidden_layers: 6
  hidden_size: 768
  num_attention_heads: 12
  intermediate_size: 3072
  vocab_size: 50265
  max_position_embeddings: 514
  type_vocab_size: 1
  layer_norm_eps: 1.0e-5
