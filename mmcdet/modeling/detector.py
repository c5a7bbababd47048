"""What every detector shares: batching, the vocabulary, and Detectron2's calling convention.

Shapes: B images, G true boxes of each, K classes, D text width. Boxes are xyxy pixels.
"""

import dataclasses
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY, Backbone, detector_postprocess
from detectron2.structures import Boxes, Instances
from torch import nn

from mmcdet.data.canvas import Canvas, on_canvases
from mmcdet.data.samples import Sample, SampleText
from mmcdet.modeling.ops.layers import guard_convolutions
from mmcdet.modeling.ops.outlines import Outlines
from mmcdet.modeling.regions import Regions
from mmcdet.modeling.registries import registered
from mmcdet.text.encoders import build_text_encoder
from mmcdet.text.name_vectors import NameVectors
from mmcdet.utils import devices
from mmcdet.utils.errors import UserError

CLOSED_VOCABULARY = (
    "GeneralizedRCNN",
    "RetinaNet",
    "ProposalNetwork",
    "PanopticFPN",
    "SemanticSegmentor",
)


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
class Images:
    tensor: torch.Tensor  # (B, 3, H, W) normalised, and zero in the padding
    limits: torch.Tensor  # (B, 1, 4) each picture's width, height, width, height
    image_sizes: list[tuple[Any, Any]]  # the same on the host: height, width


@dataclass
class Targets:
    boxes: torch.Tensor  # (B, G, 4), padded with zeros
    labels: torch.Tensor  # (B, G) indices into the class vectors
    seeds: torch.Tensor  # (B,) for anchor and RoI sampling
    outlines: Outlines
    counted_classes: torch.Tensor | None = None  # (B, K) 1 for the classes in its loss; None: all
    doubtful: torch.Tensor | None = None  # (B, M, 4), padded with zeros; no negative lies in these
    certainties: torch.Tensor | None = None  # (B, G) of soft labels; None: all are 1


class OpenVocabularyDetector(nn.Module, ABC):
    pixel_mean: torch.Tensor
    pixel_std: torch.Tensor
    class_vectors: torch.Tensor  # (K, D) unit vectors
    reference_names: Sequence[str] = ()  # any that it scores the classes against
    unshared_losses: Sequence[str] = ()  # keep their weight when a step has other sources too
    unfitted_threshold = 0.5  # for a model that no validation data has given one
    compiled_methods: Sequence[str] = ("features",)  # see mmcdet/modeling/compiling.py

    def __init__(
        self,
        backbone: Backbone,
        pixel_mean: Sequence[float],
        pixel_std: Sequence[float],
        detections_per_image: int,
        test_dtype: str = "float32",
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.detections_per_image = detections_per_image
        self.test_dtype = test_dtype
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
            "test_dtype": cfg.TEST.DTYPE,
        }

    @abstractmethod
    def batch_finders(self, images: Images) -> list[Finder]:
        """One for each image."""

    @abstractmethod
    def box_sums(
        self, images: Images, targets: Targets, class_vectors: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        """Numerators and denominators of the detection losses, added over the images."""

    @abstractmethod
    def box_losses(self, totals: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The detection losses, from `box_sums` added over the whole batch."""

    def regions(self, canvas: Canvas, count: int) -> Regions:
        """Each image's `count` best proposals in the text space, for the caption losses."""
        raise UserError(f"{type(self).__name__} has no regions for MMC-Det's caption losses.")

    def has_trunk_of(self, other: "OpenVocabularyDetector") -> bool:
        """Whether `finder_from` can take the other's finders, and so save a pass."""
        return False

    def finder_from(self, finder: Finder) -> Finder:
        raise NotImplementedError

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

    def set_classes(self, cfg: CfgNode, names: Sequence[str]) -> None:
        """For a model from Detectron2's `build_model`, which has no vocabulary yet."""
        guard_convolutions(self)
        self.set_training_vocabulary(names, NameVectors.of(build_text_encoder(cfg, self.device)))

    def features(self, pixels: torch.Tensor) -> dict[str, torch.Tensor]:
        return self.backbone(pixels)

    def precision(self) -> AbstractContextManager[Any]:
        """Of prediction. A `Finder` enters it too, where it runs more of the network."""
        name = "float32" if torch.jit.is_tracing() else self.test_dtype
        return devices.autocast(self.device, devices.autocast_dtype(name, self.device))

    def images(self, canvas: Canvas) -> Images:
        sizes = [(sample.image.shape[1], sample.image.shape[2]) for sample in canvas]
        limits = devices.send([[[w, h, w, h]] for h, w in sizes], self.device, torch.float32)
        pixels = devices.send(canvas.pixels, self.device)
        rows, columns = (torch.arange(side, device=self.device) for side in pixels.shape[1:3])
        is_padding = (rows[:, None] >= limits[..., 1:2]) | (columns >= limits[..., :1])
        pixels = (pixels.permute(0, 3, 1, 2) - self.pixel_mean).div_(self.pixel_std)
        pixels.masked_fill_(is_padding[:, None], 0)
        below, beside = (-side % self.size_divisibility for side in pixels.shape[2:])
        if below or beside:
            pixels = F.pad(pixels, (0, beside, 0, below))
        return Images(pixels, limits, sizes)

    def targets(self, canvas: Canvas, labels: Sequence[Sequence[int]]) -> Targets:
        """`labels` has one for each box of each sample."""
        rows = [[*own, *[0] * (canvas.boxes.shape[1] - len(own))] for own in labels]
        seeds = [sample.text.seed for sample in canvas]
        boxes, ids, keys, edges, counts = (
            devices.send(values, self.device)
            for values in (canvas.boxes, rows, seeds, canvas.edges, canvas.edge_counts)
        )
        doubtful, certainties = (
            None if values is None else devices.send(values, self.device)
            for values in (canvas.doubtful, canvas.certainties)
        )
        return Targets(boxes, ids, keys, Outlines(edges, counts), None, doubtful, certainties)

    def finders(self, samples: Sequence[Sample]) -> list[Finder]:
        by_index: dict[int, Finder] = {}
        with self.precision():
            for indices, canvas in on_canvases(samples, self.size_divisibility):
                by_index.update(zip(indices, self.batch_finders(self.images(canvas)), strict=True))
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
        if not len(self.class_vectors):
            raise UserError("This model has no classes yet. Call model.set_classes(cfg, names).")
        if not self.training:
            return self.inference(batched_inputs)
        samples = [_as_sample(entry, training=True) for entry in batched_inputs]
        height, width = map(max, zip(*(sample.padded_size for sample in samples), strict=True))
        canvas = Canvas.of([dataclasses.replace(s, padded_size=(height, width)) for s in samples])
        labels = [entry["instances"].gt_classes.tolist() for entry in batched_inputs]
        sums = self.box_sums(self.images(canvas), self.targets(canvas, labels), self.class_vectors)
        return self.box_losses(sums)


def sharing_trunks[T](items: Iterable[T], detector_of: Callable[[T], nn.Module]) -> list[list[T]]:
    """In groups whose detectors can go to `finders_of` together."""
    groups = itertools.groupby(items, lambda item: detector_of(item).backbone)
    return [list(group) for _, group in groups]


def finders_of(
    detectors: Sequence[OpenVocabularyDetector], samples: Sequence[Sample]
) -> list[list[Finder]]:
    """Each detector's, from one pass through the trunk that they share."""
    first = detectors[0].finders(samples)
    return [first, *([other.finder_from(own) for own in first] for other in detectors[1:])]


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


def text_width_of(cfg: CfgNode) -> int:
    """For `from_config`, when Detectron2's `build_model` calls it with the config alone."""
    return build_text_encoder(cfg, torch.device(cfg.MODEL.DEVICE)).width


def build_detector(cfg: CfgNode, text_width: int) -> OpenVocabularyDetector:
    """On the CPU, with no vocabulary yet."""
    if cfg.MODEL.META_ARCHITECTURE in CLOSED_VOCABULARY:
        raise UserError(
            f"{cfg.MODEL.META_ARCHITECTURE} has a fixed set of classes. "
            "Set MODEL.META_ARCHITECTURE TextRCNN, which takes Detectron2's backbones and heads."
        )
    build = registered(META_ARCH_REGISTRY, "MODEL.META_ARCHITECTURE", cfg.MODEL.META_ARCHITECTURE)
    detector = build(cfg, text_width).to(memory_format=torch.channels_last)
    guard_convolutions(detector)
    return detector
