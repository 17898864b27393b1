kind: blt
