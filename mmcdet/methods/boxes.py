"""Training any detector on boxes."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from detectron2.config import CfgNode

from mmcdet.data.canvas import Canvas
from mmcdet.methods.base import Batch, Losses, Objective, Partial
from mmcdet.methods.federated import draw_counted_classes
from mmcdet.modeling.detector import OpenVocabularyDetector
from mmcdet.utils.devices import send


@dataclass
class BoxContext:
    labels: list[list[int]]  # per image
    counted_classes: np.ndarray | None  # (images, classes)


@dataclass
class BoxObjective(Objective[BoxContext]):
    detector: OpenVocabularyDetector
    weight: float
    federated_classes: int  # 0: every class is a negative
    federated_group: int
    learned_vectors: torch.Tensor | None = None  # in place of the detector's own

    @classmethod
    def of(
        cls,
        cfg: CfgNode,
        detector: OpenVocabularyDetector,
        weight: float,
        learned_vectors: torch.Tensor | None = None,
    ) -> "BoxObjective":
        head = cfg.MODEL.ROI_BOX_HEAD
        classes = head.FED_LOSS_NUM_CLASSES * head.USE_FED_LOSS
        return cls(detector, weight, classes, head.FED_LOSS_GROUP, learned_vectors)

    def prepare(self, batch: Batch) -> BoxContext:
        names = self.detector.class_names
        label_of = {name: label for label, name in enumerate(names)}
        labels = [[label_of[name] for name in text.box_names] for text in batch.texts]
        counted = None
        if self.federated_classes:
            counts = np.array([batch.image_counts[name] for name in names])
            counted = draw_counted_classes(
                labels, counts, self.federated_classes, self.federated_group, batch.seed
            )
        if (looked_for := batch.looked_for(names)) is not None:
            counted = looked_for.astype(np.float32) * (1 if counted is None else counted)
        return BoxContext(labels, counted)

    def encode(self, canvas: Canvas, context: BoxContext) -> Partial:
        detector, positions = self.detector, canvas.positions
        targets = detector.targets(canvas, [context.labels[position] for position in positions])
        if context.counted_classes is not None:
            targets.counted_classes = send(context.counted_classes[positions], detector.device)
        vectors = detector.class_vectors if self.learned_vectors is None else self.learned_vectors
        return Partial(detector.box_sums(detector.images(canvas), targets, vectors))

    def losses(self, totals: Mapping[str, torch.Tensor], context: BoxContext) -> Losses:
        terms = {
            name: self.weight * term for name, term in self.detector.box_losses(totals).items()
        }
        return Losses(terms, unshared=self.detector.unshared_losses)
