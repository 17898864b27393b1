kind: sqrt
