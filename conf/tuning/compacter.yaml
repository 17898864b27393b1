kinds: [compacter]
