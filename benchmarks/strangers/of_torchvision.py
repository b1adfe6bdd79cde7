"""The smallest of each of torchvision's kinds of model: classifiers, segmenters, detectors, video and optical flow."""

import torch
from torchvision import models

from strangers import Specimen

_DETECTING = {"weights_backbone": None, "num_classes": 3, "min_size": 96, "max_size": 96}
_FEW_BOXES = {"rpn_post_nms_top_n_test": 4, "rpn_post_nms_top_n_train": 4, "box_batch_size_per_image": 4}
_SEGMENTING = {"weights_backbone": None, "num_classes": 3}
_IMAGE = (3, 64, 64)
_CLASSIFIERS = (
    *("alexnet", "convnext_tiny", "densenet121", "efficientnet_b0", "efficientnet_v2_s", "mnasnet0_5", "mobilenet_v2"),
    *("mobilenet_v3_small", "regnet_x_400mf", "regnet_y_400mf", "resnet18", "resnext50_32x4d", "shufflenet_v2_x0_5"),
    *("squeezenet1_1", "swin_t", "swin_v2_t"),
)
_MODELS = {
    **dict.fromkeys(_CLASSIFIERS, ({"num_classes": 10}, _IMAGE)),
    "googlenet": ({"init_weights": False}, _IMAGE),
    "inception_v3": ({"init_weights": False, "aux_logits": False}, (3, 96, 96)),
    "maxvit_t": ({}, (3, 224, 224)),
    "vit_b_32": ({"image_size": 64}, _IMAGE),
    **dict.fromkeys(
        ("lraspp_mobilenet_v3_large", "deeplabv3_mobilenet_v3_large", "fcn_resnet50"), (_SEGMENTING, _IMAGE)
    ),
    "fasterrcnn_mobilenet_v3_large_320_fpn": (_DETECTING | _FEW_BOXES, (3, 96, 96)),
    "ssdlite320_mobilenet_v3_large": (_SEGMENTING, (3, 96, 96)),
    **dict.fromkeys(("retinanet_resnet50_fpn", "fcos_resnet50_fpn"), (_DETECTING, (3, 96, 96))),
    "maskrcnn_resnet50_fpn": (_DETECTING | _FEW_BOXES, (3, 96, 96)),
    "mc3_18": ({}, (3, 4, 32, 32)),
    "raft_small": ({}, (3, 128, 128)),
}


def names():
    return list(_MODELS)


def build(name):
    arguments, shape = _MODELS[name]
    images = torch.rand(2, *shape)
    is_detector = name in models.list_models(models.detection)
    args = (list(images),) if is_detector else (images, images.roll(2, -1), 2) if "raft" in name else (images,)
    return Specimen(models.get_model(name, **arguments).eval(), args, {}, {"inputs": args})
