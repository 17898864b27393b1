name: resnet18
library: torchvision
source: timm/resnet18.a1_in1k
shape: {name: resnet18}
