name: gpt2-large
source: openai-community/gpt2-large
shape: {model_type: gpt2, n_layer: 36, n_embd: 1280, n_head: 20}
