kind: lmo
