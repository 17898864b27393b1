name: resnet50
library: torchvision
source: timm/resnet50.a1_in1k
shape: {name: resnet50}
