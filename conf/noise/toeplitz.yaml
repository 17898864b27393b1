kind: toeplitz
