"""What every detector shares: batching, the vocabulary, and Detectron2's calling convention.

Shapes: K classes, D text width. Boxes are xyxy pixels.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY, Backbone, detector_postprocess
from detectron2.structures import ImageList, Instances
from torch import nn

from mmcdet.data.images import padded_size
from mmcdet.data.samples import Polygons, Sample, SampleText
from mmcdet.modeling.registries import registered

# Given class vectors (K, D), a count and whether masks are wanted, an image's best detections of
# those classes, best first: `pred_boxes` on the resized image, `scores`, `pred_classes`, and
# `pred_masks` within the boxes if the detector has masks.
Finder = Callable[[torch.Tensor, int, bool], Instances]


@dataclass
class Target:
    boxes: torch.Tensor  # (N, 4)
    labels: torch.Tensor  # (N,) indices into the class vectors
    rng: torch.Generator  # the sample's own, on the CPU, for anchor and RoI sampling
    polygons: Sequence[Polygons] = ()  # per box, if the data has outlines
    counted_classes: torch.Tensor | None = None  # (K,) 1 for the classes in its loss; None: all


class OpenVocabularyDetector(nn.Module, ABC):
    pixel_mean: torch.Tensor
    pixel_std: torch.Tensor
    class_vectors: torch.Tensor  # (K, D) unit vectors
    unshared_losses: Sequence[str] = ()  # keep their weight when a step has other sources too

    def __init__(
        self,
        backbone: Backbone,
        pixel_mean: Sequence[float],
        pixel_std: Sequence[float],
        detections_per_image: int,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.detections_per_image = detections_per_image
        self.class_names: list[str] = []
        self.register_buffer("pixel_mean", torch.tensor(pixel_mean).float()[:, None, None], False)
        self.register_buffer("pixel_std", torch.tensor(pixel_std).float()[:, None, None], False)
        self.register_buffer("class_vectors", torch.zeros(0, 0), False)

    @classmethod
    def shared_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return {
            "pixel_mean": cfg.MODEL.PIXEL_MEAN,
            "pixel_std": cfg.MODEL.PIXEL_STD,
            "detections_per_image": cfg.TEST.DETECTIONS_PER_IMAGE,
        }

    @abstractmethod
    def _finders(self, images: ImageList) -> list[Finder]:
        """Does all the work that is the same for any classes."""

    @abstractmethod
    def _box_sums(
        self, images: ImageList, targets: Sequence[Target], class_vectors: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        """Numerators and denominators of the detection losses, added over the images."""

    @abstractmethod
    def box_losses(self, totals: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The detection losses, from `box_sums` added over the whole batch."""

    @property
    def device(self) -> torch.device:
        return self.pixel_mean.device

    def set_vocabulary(self, names: Sequence[str], vectors: torch.Tensor) -> None:
        self.class_names = list(names)
        self.class_vectors = vectors.detach().to(self.device)

    def batches(self, samples: Sequence[Sample]) -> Iterator[tuple[list[int], ImageList]]:
        """Normalised images of one padded size at a time, with their indices in `samples`."""
        groups = defaultdict(list)
        for index, sample in enumerate(samples):
            size = padded_size(sample.padded_size, max(self.backbone.size_divisibility, 1))
            groups[size].append(index)
        for size, indices in groups.items():
            pixels = torch.zeros(len(indices), *size, 3, device=self.device).permute(0, 3, 1, 2)
            sizes = [(samples[i].image.shape[1], samples[i].image.shape[2]) for i in indices]
            for canvas, index, (height, width) in zip(pixels, indices, sizes, strict=True):
                image = samples[index].image.to(self.device, non_blocking=True)
                canvas[:, :height, :width] = (image - self.pixel_mean) / self.pixel_std
            yield indices, ImageList(pixels, sizes)

    def targets(self, samples: Sequence[Sample], labels: Sequence[torch.Tensor]) -> list[Target]:
        return [
            Target(
                sample.boxes.to(self.device),
                sample_labels.to(self.device),
                torch.Generator().manual_seed(sample.text.seed),
                sample.polygons,
            )
            for sample, sample_labels in zip(samples, labels, strict=True)
        ]

    def box_sums(
        self, samples: Sequence[Sample], targets: Sequence[Target], class_vectors: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        return added(
            [
                self._box_sums(images, [targets[i] for i in indices], class_vectors)
                for indices, images in self.batches(samples)
            ]
        )

    @torch.no_grad()
    def detect_resized(
        self,
        samples: Sequence[Sample],
        class_vectors: torch.Tensor | None = None,
        count: int | None = None,
        classes_per_pass: int | None = None,
        with_masks: bool = True,
    ) -> list[Instances]:
        """What the `Finder`s give; by default, for the model's own vocabulary.

        With `classes_per_pass`, each group of so many classes gets `count` detections of its own.
        """
        vectors = self.class_vectors if class_vectors is None else class_vectors
        group_size, count = classes_per_pass or len(vectors), count or self.detections_per_image
        found = {}
        for indices, images in self.batches(samples):
            for index, find in zip(indices, self._finders(images), strict=True):
                groups = [find(group, count, with_masks) for group in vectors.split(group_size)]
                for number, group in enumerate(groups):
                    group.pred_classes = group.pred_classes + number * group_size
                found[index] = Instances.cat(groups)
        return [found[index] for index in range(len(samples))]

    def detect(self, samples: Sequence[Sample], *options: Any, **named: Any) -> list[Instances]:
        """`detect_resized`, with boxes and masks on the original pictures."""
        found = self.detect_resized(samples, *options, **named)
        return [
            detector_postprocess(f, *s.original_size) for f, s in zip(found, samples, strict=True)
        ]

    def inference(
        self, batched_inputs: Sequence[Mapping[str, Any]], do_postprocess: bool = True
    ) -> list[Any]:
        samples = [_as_sample(entry, training=False) for entry in batched_inputs]
        if not do_postprocess:
            return self.detect_resized(samples)
        return [{"instances": instances} for instances in self.detect(samples)]

    def forward(self, batched_inputs: Sequence[Mapping[str, Any]]) -> Any:
        """Detectron2's convention: detections in eval mode, and a dict of losses in training."""
        if not self.training:
            return self.inference(batched_inputs)
        samples = [_as_sample(entry, training=True) for entry in batched_inputs]
        targets = self.targets(samples, [entry["instances"].gt_classes for entry in batched_inputs])
        return self.box_losses(self.box_sums(samples, targets, self.class_vectors))


def added(parts: Sequence[Mapping[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    return {name: torch.stack([part[name] for part in parts]).sum() for name in parts[0]}


def _as_sample(entry: Mapping[str, Any], training: bool) -> Sample:
    height, width = entry["image"].shape[1:]
    sample = Sample(entry["image"], (height, width), SampleText(seed=0))
    sample.original_size = (entry.get("height", height), entry.get("width", width))
    if training:
        sample.text = SampleText(seed=int(torch.randint(2**31, ())))
        sample.boxes = entry["instances"].gt_boxes.tensor
        if entry["instances"].has("gt_masks"):
            sample.polygons = entry["instances"].gt_masks.polygons
    return sample


def build_detector(cfg: CfgNode, text_width: int) -> OpenVocabularyDetector:
    """On the CPU, with no vocabulary yet."""
    build = registered(META_ARCH_REGISTRY, "MODEL.META_ARCHITECTURE", cfg.MODEL.META_ARCHITECTURE)
    return build(cfg, text_width).to(memory_format=torch.channels_last)
