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
from detectron2.structures import Boxes, ImageList, Instances
from torch import nn

from mmcdet.data.images import padded_size
from mmcdet.data.samples import Polygons, Sample, SampleText
from mmcdet.modeling.layers import replace_layers
from mmcdet.modeling.registries import registered


class Finder(ABC):
    """One image, with all the work done that is the same for any classes."""

    @abstractmethod
    def find(self, class_vectors: torch.Tensor, count: int, with_masks: bool) -> Instances:
        """The best detections, best first: `pred_boxes` on the resized image, `scores`,
        `pred_classes`, `pred_embeddings`, and `pred_masks` within the boxes if there are masks."""

    @abstractmethod
    def proposals(self, class_vectors: torch.Tensor, count: int) -> torch.Tensor:
        """(up to `count`, 4): the boxes that most look like an object, whatever its name."""

    @abstractmethod
    def name(self, boxes: torch.Tensor, class_vectors: torch.Tensor) -> torch.Tensor:
        """(N, K): each class's score for given boxes (N, 4)."""

    def find_in_passes(
        self, class_vectors: torch.Tensor, count: int, with_masks: bool, per_pass: int | None = None
    ) -> Instances:
        """Each group of `per_pass` classes gets `count` detections of its own."""
        size = per_pass or len(class_vectors)
        groups = [self.find(group, count, with_masks) for group in class_vectors.split(size)]
        for number, group in enumerate(groups):
            group.pred_classes = group.pred_classes + number * size
        return Instances.cat(groups)


def detections(
    image_size: tuple[int, int],
    boxes: torch.Tensor,
    scores: torch.Tensor,
    classes: torch.Tensor,
    embeddings: torch.Tensor,
) -> Instances:
    return Instances(
        image_size,
        pred_boxes=Boxes(boxes),
        scores=scores,
        pred_classes=classes,
        pred_embeddings=embeddings,
    )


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
    reference_names: Sequence[str] = ()  # any that it scores the classes against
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
    def batch_finders(self, images: ImageList) -> list[Finder]:
        """One for each image."""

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

    @property
    def size_divisibility(self) -> int:
        return max(self.backbone.size_divisibility, 1)

    def set_vocabulary(self, names: Sequence[str], vectors: torch.Tensor) -> None:
        self.class_names = list(names)
        self.class_vectors = vectors.detach().to(self.device)

    def set_training_vocabulary(
        self, names: Sequence[str], embed: Callable[[Sequence[str]], torch.Tensor]
    ) -> None:
        """The classes with boxes, which are also the vocabulary until another is set."""
        self.set_vocabulary(names, embed(names))

    def batches(self, samples: Sequence[Sample]) -> Iterator[tuple[list[int], ImageList]]:
        """Normalised images of one padded size at a time, with their indices in `samples`."""
        groups = defaultdict(list)
        for index, sample in enumerate(samples):
            size = padded_size(sample.padded_size, self.size_divisibility)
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

    def finders(self, samples: Sequence[Sample]) -> list[Finder]:
        by_index: dict[int, Finder] = {}
        for indices, images in self.batches(samples):
            by_index.update(zip(indices, self.batch_finders(images), strict=True))
        return [by_index[index] for index in range(len(samples))]

    @torch.no_grad()
    def inference(
        self, batched_inputs: Sequence[Mapping[str, Any]], do_postprocess: bool = True
    ) -> list[Any]:
        samples = [_as_sample(entry, training=False) for entry in batched_inputs]
        found = [
            finder.find(self.class_vectors, self.detections_per_image, with_masks=True)
            for finder in self.finders(samples)
        ]
        if not do_postprocess:
            return found
        return [
            {"instances": detector_postprocess(instances, *sample.original_size)}
            for instances, sample in zip(found, samples, strict=True)
        ]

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
    detector = build(cfg, text_width).to(memory_format=torch.channels_last)
    replace_layers(detector)
    return detector
