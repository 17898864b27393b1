name: gpt2-xl
source: openai-community/gpt2-xl
shape: {model_type: gpt2, n_layer: 48, n_embd: 1600, n_head: 25}
