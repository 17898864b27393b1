kind: gaussian
