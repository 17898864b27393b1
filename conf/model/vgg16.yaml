name: vgg16
library: torchvision
shape: {name: vgg16}
