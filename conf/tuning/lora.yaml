kinds: [lora]
