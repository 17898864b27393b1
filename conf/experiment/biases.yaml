# @package _global_
# The share of biases in each model.
common:
  models: model=vgg16,resnet18,resnet50,vit-small,vit-base,vit-large,gpt2,gpt2-medium,gpt2-large,roberta-base,roberta-large
quick: {minutes: 0.3, sweeps: ["job=count mech=bitfit ${common.models}"]}
paper: ${quick}
