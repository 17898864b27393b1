name: gpt2-medium
source: openai-community/gpt2-medium
shape: {model_type: gpt2, n_layer: 24, n_embd: 1024, n_head: 16}
