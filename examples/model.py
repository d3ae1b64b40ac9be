"""The small CNN that the training examples share. It takes images of any size."""

from torch import nn


class SmallCNN(nn.Sequential):
    def __init__(self, classes=10):
        blocks = [nn.Sequential(nn.Conv2d(a, b, 3, 2, 1), nn.ReLU()) for a, b in ((3, 16), (16, 32), (32, 64))]
        super().__init__(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))

    def forward(self, images):
        """Batches arrive as uint8, which is a quarter of the bytes to move to the device."""
        return super().forward(images / 64 - 2)
