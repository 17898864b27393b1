name: gpt2
source: openai-community/gpt2
shape: {model_type: gpt2, n_layer: 12, n_embd: 768, n_head: 12}
