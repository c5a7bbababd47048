"""OWL-ViT and OWLv2 (Minderer et al. 2022, 2023): each patch of a ViT gives one box.

Shapes: B images, P patches, R chosen ones, N given boxes, K classes, C trunk width, D text width.
Boxes are xyxy, as fractions of the square unless they are called pixels.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.structures import Instances
from torch import nn

from mmcdet.data.canvas import Canvas
from mmcdet.modeling.backbones.owl_trunk import OwlTrunk, vision_config
from mmcdet.modeling.classifier import full_precision, sigmoid_
from mmcdet.modeling.detector import (
    Finder,
    Images,
    OpenVocabularyDetector,
    Targets,
    detections,
    text_width_of,
)
from mmcdet.modeling.detectors.owl_losses import match, owl_losses, owl_sums
from mmcdet.modeling.ops.boxes import centres_of, lie_in, paired_iou, take
from mmcdet.modeling.ops.selection import best_after_nms, top_indices
from mmcdet.modeling.regions import Regions
from mmcdet.utils.errors import UserError

ANY_OBJECT = ("an object", "an animal", "a thing")  # spelt unlike any name that could be taught
GRID_EPS = 1e-4


@dataclass
class Patches:
    """What the heads say, whatever the classes. logit = (vector . class vector + shift) x scale"""

    vectors: torch.Tensor  # (B, P, D) unit vectors
    shifts: torch.Tensor  # (B, P, 1)
    scales: torch.Tensor  # (B, P, 1)
    boxes: torch.Tensor  # (B, P, 4)

    def logits(self, class_vectors: torch.Tensor) -> torch.Tensor:
        """(B, P, K). A taught class's vector need not have length 1."""
        with full_precision(class_vectors):
            return (self.vectors @ class_vectors.T + self.shifts) * self.scales

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Patches":
        return Patches(*map(change, vars(self).values()))


class OwlHeads(nn.Module):
    box_bias: torch.Tensor  # (P, 4) the logits of each patch's own box: centre and sides

    def __init__(self, config: Any, text_width: int, grid: int) -> None:
        from transformers.models.owlvit import modeling_owlvit as owlvit

        super().__init__()
        text_config = SimpleNamespace(hidden_size=text_width)
        sizes = SimpleNamespace(vision_config=config, text_config=text_config)
        self.class_head = owlvit.OwlViTClassPredictionHead(sizes)
        self.box_head = owlvit.OwlViTBoxPredictionHead(sizes)
        steps = torch.arange(1, grid + 1, device="cpu") / grid
        centres = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), dim=2).flatten(0, 1)
        own = F.pad(centres, (0, 2), value=1 / grid)
        self.register_buffer("box_bias", (own + GRID_EPS).log() - (GRID_EPS - own).log1p(), False)

    def forward(self, features: torch.Tensor, with_boxes: bool = True) -> Patches:
        """(B, P, C). In 16 bits, an edge would move by pixels and a score by hundredths.

        These boxes have no gradient: few are ever in a loss, and `boxes` makes those again.
        """
        head, features = self.class_head, features.float()
        with torch.no_grad():
            boxes = self.boxes(features) if with_boxes else features[..., :0]
        with full_precision(features):
            vectors = F.normalize(head.dense0(features), dim=2)
            scales = F.elu(head.logit_scale(features)) + 1
            return Patches(vectors, head.logit_shift(features), scales, boxes)

    def boxes(self, features: torch.Tensor, rows: torch.Tensor | None = None) -> torch.Tensor:
        """Of all patches, or of each image's `rows` (B, N)."""
        own = features if rows is None else take(features, rows)
        bias = self.box_bias if rows is None else self.box_bias[rows]
        with full_precision(features):
            centres, sides = (self.box_head(own.float()) + bias).sigmoid().split(2, dim=2)
        return torch.cat([centres - sides / 2, centres + sides / 2], dim=2)


@META_ARCH_REGISTRY.register()
class Owl(OpenVocabularyDetector):
    any_object: torch.Tensor  # the vectors of `ANY_OBJECT`
    reference_names = ANY_OBJECT
    unfitted_threshold = 0.27
    compiled_methods = ("features", "_sums")

    @configurable
    def __init__(
        self, *, heads: OwlHeads, side: int, candidates: int, nms_threshold: float, **shared: Any
    ) -> None:
        super().__init__(**shared)
        self.heads = heads
        self.side = side
        self.candidates = candidates
        self.nms_threshold = nms_threshold
        self.register_buffer("any_object", torch.zeros(0, 0), False)

    @classmethod
    def from_config(cls, cfg: CfgNode, text_width: int = 0) -> dict[str, Any]:
        text_width = text_width or text_width_of(cfg)
        if cfg.MODEL.MASK_ON:
            raise UserError("OWL predicts no masks. Set MODEL.MASK_ON false.")
        config, owl, side = vision_config(cfg), cfg.MODEL.OWL, cfg.INPUT.SQUARE.SIDE
        heads = OwlHeads(config, text_width, side // owl.PATCH)
        cache = cfg.MODEL.BACKBONE.CACHE_GB, cfg.TEST.DTYPE
        return {
            "backbone": OwlTrunk(config, owl.TUNED_BLOCKS, *cache),
            "heads": heads.requires_grad_(owl.TUNE_HEADS),
            "side": side,
            "candidates": owl.PRE_NMS_TOPK_TEST,
            "nms_threshold": owl.NMS_THRESH_TEST,
            **cls.shared_config(cfg),
        }

    def set_training_vocabulary(
        self, names: Sequence[str], embed: Callable[[Sequence[str]], torch.Tensor]
    ) -> None:
        super().set_training_vocabulary(names, embed)
        self.any_object = embed(self.reference_names)

    def images(self, canvas: Canvas) -> Images:
        """A sample's image is the whole square, so its own size is the picture's part of that."""
        if any(sample.image.shape[1:] != (self.side, self.side) for sample in canvas):
            raise UserError(f"This model takes pictures of {self.side}x{self.side} pixels.")
        sizes = [sample.extent or (self.side, self.side) for sample in canvas]
        return dataclasses.replace(super().images(canvas), image_sizes=sizes)

    def patches(self, images: Images, with_boxes: bool = True) -> Patches:
        return self.heads(self.features(images.tensor)["patches"], with_boxes)

    def box_sums(
        self, images: Images, targets: Targets, class_vectors: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        features = self.features(images.tensor)["patches"]
        truth = targets.boxes / self.side
        doubtful = None if targets.doubtful is None else targets.doubtful / self.side
        counted = targets.counted_classes
        return self._sums(features, truth, targets.labels, class_vectors, counted, doubtful)

    def _sums(
        self,
        features: torch.Tensor,
        truth: torch.Tensor,
        labels: torch.Tensor,
        class_vectors: torch.Tensor,
        counted_classes: torch.Tensor | None,
        doubtful: torch.Tensor | None,
    ) -> dict[str, torch.Tensor]:
        patches = self.heads(features)
        logits = patches.logits(class_vectors)
        rows = match(logits, patches.boxes, truth, labels)
        own = self.heads.boxes(features, rows.clamp(min=0))
        counted = None if counted_classes is None else counted_classes[:, None]
        if doubtful is not None:
            is_clear = ~lie_in(centres_of(patches.boxes), doubtful)[..., None]
            counted = is_clear if counted is None else counted * is_clear
        return owl_sums(logits, rows, own, truth, labels, counted)

    def box_losses(self, totals: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return owl_losses(totals)

    def objects(self, patches: Patches, count: int) -> Patches:
        """(B, R, ...): the `count` patches that most look like any object."""
        rows = top_indices(patches.logits(self.any_object).amax(dim=2), count)
        return patches.map(lambda values: take(values, rows))

    def regions(self, canvas: Canvas, count: int) -> Regions:
        best = self.objects(self.patches(self.images(canvas)), count)
        whole_image = F.normalize(best.vectors.mean(dim=1))
        mask = torch.ones_like(best.scales[..., 0], dtype=torch.bool)
        return Regions(best.vectors, best.boxes.clamp(0, 1), mask, whole_image)

    def batch_finders(self, images: Images) -> list[Finder]:
        features = self.features(images.tensor)["patches"]
        patches = self.heads(features)
        return [
            OwlFinder(self, features[[row]], patches.map(lambda values, row=row: values[row]), size)
            for row, size in enumerate(images.image_sizes)
        ]

    def has_trunk_of(self, other: OpenVocabularyDetector) -> bool:
        if not isinstance(other, Owl):
            return False
        ours, theirs = (
            model.backbone.state_dict() | {"mean": model.pixel_mean, "std": model.pixel_std}
            for model in (self, other)
        )
        return ours.keys() == theirs.keys() and all(ours[key].equal(theirs[key]) for key in ours)

    def finder_from(self, finder: Finder) -> Finder:
        assert isinstance(finder, OwlFinder)
        patches = self.heads(finder.features).map(lambda values: values[0])
        return OwlFinder(self, finder.features, patches, finder.size)


@dataclass
class OwlFinder(Finder):
    detector: Owl
    features: torch.Tensor  # (1, P, C)
    patches: Patches  # (P, ...)
    size: tuple[Any, Any]

    @property
    def pixel_boxes(self) -> torch.Tensor:
        return self.patches.boxes * self.detector.side

    def find(self, class_vectors: torch.Tensor, count: int, with_masks: bool) -> Instances:
        detector, width = self.detector, len(class_vectors)
        boxes, scores = self.pixel_boxes, sigmoid_(self.patches.logits(class_vectors))
        is_on_picture = (boxes[:, 0] < self.size[1]) & (boxes[:, 1] < self.size[0])
        scores = (scores * is_on_picture[:, None]).flatten()
        best = top_indices(scores, max(detector.candidates, count))
        rows, classes = best // width, best % width
        kept = best_after_nms(boxes[rows], scores[best], detector.nms_threshold, count, classes)
        rows = rows[kept]
        vectors = self.patches.vectors[rows]
        return detections(self.size, boxes[rows], scores[best[kept]], classes[kept], vectors)

    def proposals(self, class_vectors: torch.Tensor, count: int) -> torch.Tensor:
        asked = torch.cat([class_vectors, self.detector.any_object])
        return self.pixel_boxes[top_indices(self.patches.logits(asked).amax(dim=1), count)]

    def name(self, boxes: torch.Tensor, class_vectors: torch.Tensor) -> torch.Tensor:
        """By the patch that both fits a box and is sure of some class."""
        scores = self.patches.logits(class_vectors).sigmoid()
        fits = paired_iou(boxes[:, None], self.pixel_boxes)
        return scores[(fits**4 * scores.amax(dim=1)).argmax(dim=1)]
