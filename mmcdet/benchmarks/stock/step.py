"""The baseline's training step."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from detectron2.structures import Boxes, Instances, PolygonMasks
from detectron2.utils.events import EventStorage

from mmcdet.benchmarks.stock.c4 import stock_c4
from mmcdet.benchmarks.stock.centernet2 import stock_centernet2
from mmcdet.benchmarks.stock.layers import make_stock_atss
from mmcdet.config import with_overrides
from mmcdet.data.canvas import Canvas, on_canvases
from mmcdet.data.samples import Sample
from mmcdet.data.steps import Share
from mmcdet.engine.feed import Step
from mmcdet.engine.scalars import Scalars
from mmcdet.engine.solver import Solver
from mmcdet.engine.trainer import Trainer
from mmcdet.methods.base import Batch, Losses
from mmcdet.modeling.detectors.rcnn import TextRCNN
from mmcdet.modeling.ops.boxes import has_area
from mmcdet.modeling.regions import Regions
from mmcdet.utils.devices import send


def stock_trainer(ours: Trainer) -> Any:
    """With the same weights."""
    detector = ours.method.detector
    if isinstance(detector, TextRCNN):
        copy = stock_centernet2 if ours.cfg.MODEL.MASK_ON else stock_c4
        return StockTrainer(ours, copy(detector))
    stock = Trainer(with_overrides(ours.cfg, ["SOLVER.COMPILE", False]), ours.data)
    make_stock_atss(stock.method.detector)
    stock.solver = Solver(stock.cfg.SOLVER, stock.method, stock.num_steps)  # for the new layout
    return stock


def tightly_padded(step: Step) -> Step:
    """As Detectron2 pads a batch: to the largest of its own pictures."""

    def tight(share: Share) -> Share:
        samples, most = share.samples, share.micro_batch_size
        for first in range(0, len(samples), most := most or len(samples)):
            own = samples[first : first + most]
            size = tuple(np.max([sample.image.shape[1:] for sample in own], axis=0).tolist())
            samples[first : first + most] = [dataclasses.replace(s, padded_size=size) for s in own]
        return dataclasses.replace(share, canvases=[c for _, c in on_canvases(samples, most=most)])

    return dataclasses.replace(step, shares=list(map(tight, step.shares)))


class StockTrainer:
    """MMC-Det's, under the same teacher, caption losses and autocast as `ours`. Its rate is 0."""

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

    def take_step(self, step: Step) -> None:
        self.compute_gradients(step).read()  # Detectron2 reads every step's losses
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=False)

    def compute_gradients(self, step: Step) -> Scalars:
        totals, scalars = [], Scalars("stock")
        for share in step.shares:
            with EventStorage():
                losses = self._box_losses if share.source == "boxes" else self._caption_losses
                totals.append(losses(share).total(len(step.shares)))
            totals[-1].backward()
        if (clip := self.ours.cfg.SOLVER.CLIP_GRADIENTS).ENABLED:
            torch.nn.utils.clip_grad_value_(self.weights, clip.CLIP_VALUE)
        scalars.add("total_loss", torch.stack(totals).sum())
        return scalars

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
            partial = objective.encode(*share.canvases, context)
        return objective.losses(partial.sums | partial.rows, context)

    def _regions(self, canvas: Canvas) -> Regions:
        """As in Detic, proposals are made as in training, and cut off."""
        stock, inputs = self.detector, [_entry(sample, {}) for sample in canvas]
        images = stock.preprocess_image(inputs)
        features = stock.backbone(images.tensor)
        empty = [entry["instances"].to(stock.device) for entry in inputs]
        proposals, _ = stock.proposal_generator(images, features, empty)
        limits = send([[[w, h, w, h]] for h, w in images.image_sizes], stock.device, torch.float32)
        best = [own.proposal_boxes.tensor[: self.method.num_regions] for own in proposals]
        boxes = torch.nn.utils.rnn.pad_sequence(best, batch_first=True)
        with_whole = torch.cat([F.pad(limits[..., :2], (2, 0)), boxes], dim=1)
        vectors = _embed(stock.roi_heads, features, list(map(Boxes, with_whole)))
        vectors, fractions = vectors.unflatten(0, (len(boxes), -1)), (boxes / limits).clamp(0, 1)
        return Regions(vectors[:, 1:], fractions, has_area(fractions), vectors[:, 0])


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
