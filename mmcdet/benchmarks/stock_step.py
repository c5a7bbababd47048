"""MMC-Det's training step around a stock detector."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.structures import Boxes, Instances, PolygonMasks
from detectron2.utils.events import EventStorage

from mmcdet.data.samples import Sample
from mmcdet.data.steps import Share
from mmcdet.engine.trainer import Trainer
from mmcdet.modeling.method import Batch, Losses
from mmcdet.modeling.regions import Regions


class StockTrainer:
    """Under the same teacher, caption losses and autocast as `ours`. Its rate is 0."""

    def __init__(self, ours: Trainer, detector: Any) -> None:
        self.ours = ours
        self.method: Any = ours.method
        self.detector = detector.train()
        weights = [*detector.parameters(), *self.method.extras.parameters()]
        self.weights = [weight for weight in weights if weight.requires_grad]
        self.optimizer: torch.optim.Optimizer = (
            torch.optim.SGD(self.weights, lr=0, momentum=0.9, weight_decay=1e-4)
            if ours.cfg.SOLVER.OPTIMIZER == "SGD"
            else torch.optim.AdamW(self.weights, lr=0)
        )

    def take_step(self, shares: Sequence[Share]) -> None:
        self.compute_gradients(shares)
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=False)

    def compute_gradients(self, shares: Sequence[Share]) -> dict[str, float]:
        total = 0.0
        for share in shares:
            with EventStorage():
                losses = self._box_losses if share.source == "boxes" else self._caption_losses
                loss = losses(share).total(len(shares))
            loss.backward()
            total += loss.item()
        if (clip := self.ours.cfg.SOLVER.CLIP_GRADIENTS).ENABLED:
            torch.nn.utils.clip_grad_value_(self.weights, clip.CLIP_VALUE)
        return {"total_loss": total}

    def _box_losses(self, share: Share) -> Losses:
        label_of = {name: label for label, name in enumerate(self.method.detector.class_names)}
        with self.ours.solver.precision.autocast():
            terms = self.detector([_entry(sample, label_of) for sample in share.samples])
        return Losses(terms, unshared=self.method.detector.unshared_losses)

    def _caption_losses(self, share: Share) -> Losses:
        objective = self.method.objectives["captions"]
        objective = dataclasses.replace(objective, find_regions=self._regions)
        texts = [sample.text for sample in share.samples]
        context = objective.prepare(Batch(share.seed, texts, self.ours.embedder))
        with self.ours.solver.precision.autocast():
            partial = objective.encode(share.samples, context)
        return objective.losses(partial.sums | partial.rows, context)

    def _regions(self, samples: Sequence[Sample]) -> Regions:
        """For images of one size. As in Detic, proposals are made as in training, and cut off."""
        stock, inputs = self.detector, [_entry(sample, {}) for sample in samples]
        images = stock.preprocess_image(inputs)
        features = stock.backbone(images.tensor)
        empty = [entry["instances"].to(stock.device) for entry in inputs]
        proposals, _ = stock.proposal_generator(images, features, empty)
        height, width = images.image_sizes[0]
        whole = images.tensor.new_tensor([[0, 0, width, height]])
        best = [own.proposal_boxes.tensor[: self.method.num_regions] for own in proposals]
        boxes = torch.stack([torch.cat([whole, own]) for own in best])
        vectors = _embed(stock.roi_heads, features, list(map(Boxes, boxes)))
        vectors = vectors.unflatten(0, boxes.shape[:2])
        fractions = (boxes[:, 1:] / whole[0, 2:].repeat(2)).clamp(0, 1)
        return Regions(vectors[:, 1:], fractions, fractions[..., 2] > 0, vectors[:, 0])


def _embed(heads: Any, features: Mapping[str, torch.Tensor], boxes: list[Boxes]) -> torch.Tensor:
    if hasattr(heads, "res5"):
        pooled = heads.pooler([features["res4"]], boxes)
        stages = [(heads.res5(pooled).mean(dim=(2, 3)), heads.box_predictor)]
    else:
        maps = [features[name] for name in heads.box_in_features]
        hidden = [head(heads.box_pooler(maps, boxes)) for head in heads.box_head]
        stages = list(zip(hidden, heads.box_predictor, strict=True))
    vectors = [F.normalize(outputs.cls_score.linear(own).float()) for own, outputs in stages]
    return F.normalize(torch.stack(vectors).sum(dim=0))


def _entry(sample: Sample, label_of: Mapping[str, int]) -> dict[str, Any]:
    labels = torch.tensor([label_of[name] for name in sample.text.box_names]).long()
    instances = Instances(sample.image.shape[1:], gt_boxes=Boxes(sample.boxes), gt_classes=labels)
    instances.gt_masks = PolygonMasks(list(sample.polygons))
    return {"image": sample.image.contiguous(), "instances": instances}
