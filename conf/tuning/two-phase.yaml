# Full fine-tuning for the first third of the steps, then BiTFiT, under one budget.
kinds: [bitfit]
full_share: 0.333
