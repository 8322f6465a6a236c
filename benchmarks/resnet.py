"""ResNet-50 (He et al., 2015), so that the GPU benchmark needs no torchvision."""

from torch import nn


def convolution(inputs, outputs, side, stride=1):
    return nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False), nn.BatchNorm2d(outputs)


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.path = nn.Sequential(
            *(*convolution(inputs, width, 1), nn.ReLU(inplace=True)),
            *(*convolution(width, width, 3, stride), nn.ReLU(inplace=True)),
            *convolution(width, 4 * width, 1),
        )
        projection = () if inputs == 4 * width else convolution(inputs, 4 * width, 1, stride)
        self.shortcut = nn.Sequential(*projection)

    def forward(self, x):
        return (self.path(x) + self.shortcut(x)).relu_()


def resnet50(classes, width=64):
    """Return the network. A `width` below 64 makes every layer narrower."""
    layers = [*convolution(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    channels = width
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            layers.append(Bottleneck(channels, width << stage, 2 if stage and not block else 1))
            channels = 4 * width << stage
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)
    return nn.Sequential(*layers, *head)
