kinds: [last-layer]
