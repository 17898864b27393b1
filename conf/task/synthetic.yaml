# Random tokens or pixels of one shape, for timing.
name: synthetic
kind: synthetic
public: true
classes: 10
