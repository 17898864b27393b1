kind: bisr
