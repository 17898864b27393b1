name: resnet101
library: torchvision
source: timm/resnet101.a1_in1k
shape: {name: resnet101}
