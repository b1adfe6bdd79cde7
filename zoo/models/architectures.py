"""The registry's architectures that no library has under a name."""

from collections import OrderedDict

from torch import nn


def mlp(num_classes: int = 10, in_features: int = 784) -> nn.Module:
    layers: dict[str, nn.Module] = {
        "flatten": nn.Flatten(),
        "fc1": nn.Linear(in_features, 128),
        "relu1": nn.ReLU(),
        "fc2": nn.Linear(128, 64),
        "relu2": nn.ReLU(),
        "fc3": nn.Linear(64, num_classes),
    }
    return nn.Sequential(OrderedDict(layers))


def mnist_cnn(num_classes: int = 10) -> nn.Module:
    layers: dict[str, nn.Module] = {
        "conv1": nn.Conv2d(1, 20, 5),
        "relu1": nn.ReLU(),
        "pool1": nn.MaxPool2d(2),
        "conv2": nn.Conv2d(20, 50, 5),
        "relu2": nn.ReLU(),
        "pool2": nn.MaxPool2d(2),
        "flatten": nn.Flatten(),
        "fc1": nn.Linear(50 * 4 * 4, 500),
        "relu3": nn.ReLU(),
        "dropout": nn.Dropout(0.25),
        "fc2": nn.Linear(500, num_classes),
    }
    return nn.Sequential(OrderedDict(layers))


def overfeat(num_classes: int = 1000) -> nn.Module:
    """The "fast" OverFeat network, for 231 by 231 images."""
    features = nn.Sequential(
        *(nn.Conv2d(3, 96, 11, stride=4), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(96, 256, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(256, 512, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(512, 1024, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(1024, 1024, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
    )
    classifier = nn.Sequential(
        *(nn.Flatten(), nn.Linear(1024 * 6 * 6, 3072), nn.ReLU(), nn.Dropout()),
        *(nn.Linear(3072, 4096), nn.ReLU(), nn.Dropout()),
        nn.Linear(4096, num_classes),
    )
    return nn.Sequential(OrderedDict(features=features, classifier=classifier))


def mobilenetv1_025(num_classes: int = 1000) -> nn.Module:
    from timm.models.efficientnet import _gen_mobilenet_v1

    module: nn.Module = _gen_mobilenet_v1("mobilenetv1_100", 0.25, num_classes=num_classes)
    return module
