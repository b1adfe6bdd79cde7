"""Boxes around the objects in an image, each with a class."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from zoo.models.batch import Batch
from zoo.tasks.base import Scores, Task, Tensors
from zoo.tasks.figures import BOXES
from zoo.tasks.media import pictures
from zoo.tasks.media.base import SAMPLES, Axes, Medium
from zoo.tasks.media.images import Images, Picture
from zoo.tasks.media.text import takes_tokens

_OUTPUTS = ("logits", "pred_boxes")
# Those that show things, and are not used to calibrate a detector.
_TEST_PHOTOGRAPHS = ("calibration-chelsea", "calibration-astronaut", "calibration-coffee", "test-camera")
_CROPS = 8
_SIZE = {"shortest_edge": 320, "longest_edge": 512}  # At a detector's usual 800 pixels, float64 takes minutes.
_SHAPE = (3, 320, 320)
_SURE, _STILL_SEEN, _OVERLAP = 0.5, 0.3, 0.8
_FEWEST = 3  # boxes of an image count, even where the model is sure of none


class _Scenes(Images):
    """Images keep their proportions, and a mask says where the smaller ones are padded."""

    def encode(self, samples: Sequence[Any], kind: str) -> Batch:
        if self.processor is None or self.asked_shape:
            return super().encode(samples, kind)
        own = self.processor.size.get("shortest_edge") or 0
        smaller = {"size": _SIZE} if own > _SIZE["shortest_edge"] and kind != "data" else {}
        if "pixel_mask" not in self.processor.model_input_names:
            return super().encode(samples, kind)
        images = [pictures.read_image(*sample) for sample in samples]
        return self.of_encoded(self.processor(images, return_tensors="pt", **smaller), kind)


class Detect(Task):
    name = "detect"
    has_classes = False
    batch_size = 2

    def is_the_models(self) -> bool:
        has_a_head = any(name.endswith("ForObjectDetection") for name in self.class_names)
        return self._is_torchvisions or (has_a_head and not takes_tokens(self.module))

    @property
    def _is_torchvisions(self) -> bool:
        kinds = (kind.__module__ for kind in type(self.module).__mro__)
        return any(kind.startswith("torchvision.models.detection") for kind in kinds) and hasattr(
            self.module, "transform"
        )

    def with_targets(self, batch: Batch) -> Batch:
        """Two boxes in each image, for torchvision's detectors."""
        if not self._is_torchvisions or "targets" in batch.inputs:
            return batch
        targets = [
            _target(image.shape[-2], image.shape[-1], self.module) for image in next(iter(batch.inputs.values()))
        ]
        return replace(batch, inputs=batch.inputs | {"targets": targets})

    def misfit(self) -> str | None:
        fits = self.is_the_models() if self.main_input else not takes_tokens(self.module)
        return None if fits else "its class has no head for boxes"

    @cached_property
    def medium(self) -> Medium:
        return _Scenes(self.model, self.input_shape or (_SHAPE if self._is_torchvisions else None))

    def shipped(self, purpose: str) -> tuple[list[Any], str]:
        if purpose == "test":
            paths = [SAMPLES / f"{name}.jpg" for name in _TEST_PHOTOGRAPHS]
            crops = [Picture(path, seed) for seed in (None, 1) for path in paths]
            return crops, f"{len(paths)} shipped photographs, and a crop of each"
        paths = [path for path in sorted(SAMPLES.glob("*.jpg")) if path.stem not in _TEST_PHOTOGRAPHS]
        crops = [Picture(paths[at % len(paths)], at) for at in range(_CROPS)]
        return crops, f"{_CROPS} crops of other shipped photographs"

    def default_batch(self, size: int, seed: int) -> Batch | None:
        """Neighbours differ in their proportions, so that one of them is padded."""
        if not (self.main_input or self._is_torchvisions):
            return None
        self.check_count(size)
        paths = [SAMPLES / f"{_TEST_PHOTOGRAPHS[(seed + at) % len(_TEST_PHOTOGRAPHS)]}.jpg" for at in range(size)]
        return self.batch_of(list(map(Picture, paths)), self.medium.shipped_kind)

    def completed(self, batch: Batch) -> Batch:
        pixels = batch.inputs.get("pixel_values")
        if pixels is None or "pixel_mask" in batch.inputs:
            return batch
        whole = {"pixel_mask": torch.ones_like(pixels[:, 0], dtype=torch.long)}
        return replace(batch, inputs=batch.inputs | self.medium.of_encoded(whole, batch.kind).inputs)

    def axes(self, batch: Batch) -> Axes:
        maps = {name: held for name, held in batch.tensors.items() if held.ndim == 4 or name == "pixel_mask"}
        return {name: {held.ndim - 2: "height", held.ndim - 1: "width"} for name, held in maps.items()}

    def counted(self, names: Collection[str]) -> list[str]:
        return list(_OUTPUTS) if set(_OUTPUTS) <= set(names) else list(names)

    def scores(self, found: Tensors, exact: Tensors, piece: Batch) -> Scores:
        """A box that either side is sure of must be one that the other sees too, in whichever query."""
        if not set(_OUTPUTS) <= exact.keys():
            return {}
        matched = []
        for ours, theirs in zip(self._detections(exact), self._detections(found), strict=True):
            sure = min(_SURE, float(ours[0].topk(min(_FEWEST, len(ours[0]))).values[-1]))
            matched += [_are_seen(one, other, sure) for one, other in ((ours, theirs), (theirs, ours))]
        return {BOXES: torch.cat(matched)}

    def _detections(self, outputs: Tensors) -> list[tuple[torch.Tensor, ...]]:
        """For each image: the score, class and box of each query."""
        logits, boxes = (outputs[name].double() for name in _OUTPUTS)
        has_no_object_class = logits.shape[-1] > getattr(self.config, "num_labels", logits.shape[-1])
        scores, classes = (logits.softmax(-1)[..., :-1] if has_no_object_class else logits.sigmoid()).max(-1)
        return list(zip(scores, classes, boxes, strict=True))


def _target(height: int, width: int, detector: Any) -> Tensors:
    boxes = torch.tensor([[0.11, 0.17, 0.63, 0.71], [0.42, 0.29, 0.93, 0.87]]) * torch.tensor([width, height] * 2)
    found, heads = {"boxes": boxes, "labels": torch.ones(2, dtype=torch.long)}, getattr(detector, "roi_heads", None)
    if getattr(heads, "mask_head", None):
        masks = torch.zeros(2, height, width, dtype=torch.uint8)
        masks[:, height // 3 : 2 * height // 3, width // 2 : 3 * width // 5] = 1
        found["masks"] = masks
    if predictor := getattr(heads, "keypoint_predictor", None):
        centres = torch.cat([(boxes[:, :2] + boxes[:, 2:]) / 2, torch.ones(2, 1)], 1)
        found["keypoints"] = centres[:, None].repeat(1, predictor.out_channels, 1)
    return found


def _are_seen(one: tuple[torch.Tensor, ...], other: tuple[torch.Tensor, ...], sure: float) -> torch.Tensor:
    from torchvision.ops import box_convert, box_iou

    overlap = box_iou(*(box_convert(side[2], "cxcywh", "xyxy") for side in (one, other)))
    alike = (overlap >= _OVERLAP) & (one[1][:, None] == other[1]) & (other[0] >= sure * _STILL_SEEN / _SURE)
    return alike.any(1)[one[0] >= sure]
