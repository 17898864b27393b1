defaults: [gpt2]
