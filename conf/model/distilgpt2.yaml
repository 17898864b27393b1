name: distilgpt2
source: distilbert/distilgpt2
shape: {model_type: gpt2, n_layer: 6, n_embd: 768, n_head: 12}
