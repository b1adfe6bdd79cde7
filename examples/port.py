"""ResNet-18 with a fault that ports from TensorFlow often have. The README shows how zoo finds it."""

from torch import nn
from torch.nn import functional

import zoo


class SamePadding(nn.Conv2d):
    """TensorFlow's "same": with a stride of 2 it pads only the right and the bottom, where torch pads all sides."""

    def forward(self, images):
        return functional.conv2d(functional.pad(images, (0, 1, 0, 1)), self.weight, self.bias, self.stride)


def make():
    model = zoo.load_model("resnet18")
    ported = SamePadding(128, 256, kernel_size=3, stride=2, bias=False)
    ported.weight = model.layer3[0].conv1.weight
    model.layer3[0].conv1 = ported
    return model
