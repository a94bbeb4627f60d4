"""ResNet-50's stages, with weights under the names that its published files use.

torchvision has this network too, but importing that would add seconds to a machine's first run.
"""

from torch import Tensor, nn

_EXPANSION = 4


class Bottleneck(nn.Module):
    """Narrows, looks around and widens again, then adds its input."""

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        outputs = _EXPANSION * width
        self.conv1, self.bn1 = _normalised(inputs, width, 1)
        self.conv2, self.bn2 = _normalised(width, width, 3, stride)
        self.conv3, self.bn3 = _normalised(width, outputs, 1)
        self.relu = nn.ReLU(inplace=True)
        self.downsample = (
            None if inputs == outputs else nn.Sequential(*_normalised(inputs, outputs, 1, stride))
        )

    def forward(self, features: Tensor) -> Tensor:
        narrow = self.relu(self.bn1(self.conv1(features)))
        wide = self.bn3(self.conv3(self.relu(self.bn2(self.conv2(narrow)))))
        wide += features if self.downsample is None else self.downsample(features)
        return self.relu(wide)


def resnet50_stages() -> dict[str, nn.Module]:
    """From RGB to 2,048 channels for every 32 pixels."""
    return {
        "stem": nn.Sequential(
            *_normalised(3, 64, 7, stride=2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
        ),
        "layer1": _stage(64, width=64, blocks=3, stride=1),
        "layer2": _stage(256, width=128, blocks=4, stride=2),
        "layer3": _stage(512, width=256, blocks=6, stride=2),
        "layer4": _stage(1024, width=512, blocks=3, stride=2),
    }


def _stage(inputs: int, width: int, blocks: int, stride: int) -> nn.Sequential:
    first = Bottleneck(inputs, width, stride)
    rest = (Bottleneck(_EXPANSION * width, width, 1) for _ in range(blocks - 1))
    return nn.Sequential(first, *rest)


def _normalised(
    inputs: int, outputs: int, size: int, stride: int = 1
) -> tuple[nn.Conv2d, nn.BatchNorm2d]:
    convolution = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    if not convolution.weight.is_meta:  # drawing for those would import torch's compiler
        nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
    return convolution, nn.BatchNorm2d(outputs)
