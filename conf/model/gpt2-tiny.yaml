# One block with random weights, for job=audit.
name: gpt2-tiny
pretrained: false
shape: {model_type: gpt2, n_layer: 1, n_embd: 256, n_head: 4, vocab_size: 1024, bos_token_id: 0, eos_token_id: 0}
