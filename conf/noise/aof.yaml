kind: aof
