kind: bsr
