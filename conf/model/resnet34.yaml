name: resnet34
library: torchvision
source: timm/resnet34.a1_in1k
shape: {name: resnet34}
