name: resnet152
library: torchvision
source: timm/resnet152.a1_in1k
shape: {name: resnet152}
