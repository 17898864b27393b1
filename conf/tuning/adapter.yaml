kinds: [adapter]
