name: llama
source: HuggingFaceTB/SmolLM2-135M
shape:
  model_type: llama
  num_hidden_layers: 30
  hidden_size: 576
  num_attention_heads: 9
  intermediate_size: 1536
  num_key_value_heads: 3
  vocab_size: 49152
  max_position_embeddings: 8192
  tie_word_embeddings: true
  rms_norm_eps: 1.0e-5
  rope_parameters: {rope_type: default, rope_theta: 100000}
