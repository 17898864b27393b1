"""The CIFAR network of Kalinin and Lampert (2024): 307,498 parameters for ten classes of 32 × 32 images."""

from torch import Tensor, nn


class ConvNet(nn.Module):
    def __init__(self, num_classes: int, image_size: int, widths: tuple[int, ...] = (32, 64, 128)) -> None:
        super().__init__()
        self.features = nn.Sequential()
        for before, width in zip((3, *widths), widths):
            first, second = nn.Conv2d(before, width, 3, padding=1), nn.Conv2d(width, width, 3, padding=1)
            # Pooling before the ReLU is the same function on a quarter of the numbers.
            self.features.extend([first, nn.ReLU(inplace=True), second, nn.MaxPool2d(2), nn.ReLU()])
            for layer in (first, second):  # torch's default shrinks the signal in every layer, until noise drowns it
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
                nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
        self.fc = nn.Linear(widths[-1] * (image_size >> len(widths)) ** 2, num_classes)

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.fc(self.features(pixel_values).flatten(1))
