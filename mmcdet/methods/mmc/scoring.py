"""The teacher's accuracy on held-out captions (Table IX), and whether it uses the picture."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from detectron2.config import CfgNode

from mmcdet.data.batches import own_batches
from mmcdet.data.builtin.catalog import DataSpec
from mmcdet.data.canvas import on_canvases
from mmcdet.data.datasets import load_caption_boxes, load_captions
from mmcdet.data.records import Annotation
from mmcdet.data.samples import Sample, caption_text
from mmcdet.data.sources import held_out_caption_maker
from mmcdet.modeling.ops.boxes import paired_iou
from mmcdet.modeling.regions import Regions
from mmcdet.text.names import normalize_name
from mmcdet.utils import distributed

if TYPE_CHECKING:
    from mmcdet.methods.mmc.method import MMCDet

IMAGES_PER_BATCH = 8  # fixed, because the control takes the next image of the same batch
HIT_IOU = 0.5


@torch.no_grad()
def score_teacher(method: "MMCDet", cfg: CfgNode, spec: DataSpec) -> dict[str, Any]:
    """Percentages over every concept of every caption; docs/evaluation.md defines them."""
    with distributed.one_rank_first():
        dataset, boxes = load_captions(spec), load_caption_boxes(spec)
    objects = {str(record["id"]): record["objects"] for record in boxes.records} if boxes else {}
    size = len(dataset.records)
    batches = [b.tolist() for b in np.array_split(range(size), max(size // IMAGES_PER_BATCH, 1))]
    maker = held_out_caption_maker(cfg)
    counts: Counter[str] = Counter()
    for indices, samples in own_batches(dataset, maker, batches, cfg.DATALOADER.NUM_WORKERS):
        records = [dataset.records[index] for index in indices]
        pairs = [(i, n) for i, record in enumerate(records) for n in range(len(record["captions"]))]
        captions = method.read_captions([caption_text(records[i], n, n) for i, n in pairs])
        images = torch.tensor([image for image, _ in pairs], device=method.detector.device)
        regions = _regions(method, samples)
        answers = method.ask_teacher(regions[images], captions)
        control = method.ask_teacher(regions[(images + 1) % len(samples)], captions)
        counts.update(
            concepts=int(captions.concept_mask.sum()),
            correct=int(answers.correct.sum()),
            control=int(control.correct.sum()),
        )
        attention, seen = answers.attention.mean(dim=2).cpu(), answers.preserved.any(dim=1).cpu()
        for row, (image, _) in enumerate(pairs):
            present = objects.get(str(records[image]["id"]), [])
            for column, name in enumerate(captions.captions[row].concepts):
                truth = _true_boxes(present, name, samples[image])
                if len(truth) and seen[row].any():
                    hits = (
                        paired_iou(regions.boxes[image, :, None].cpu(), truth).amax(dim=1)
                        >= HIT_IOU
                    )
                    counts.update(located=1, hits=int(hits[attention[row, column].argmax()]))
                    counts.update({"chance": hits[seen[row]].double().mean().item()})
    totals = sum(distributed.gather(counts), Counter())

    def percent(part: str, whole: str) -> float | None:
        return 100 * totals[part] / totals[whole] if totals[whole] else None

    return {
        "masked_concepts": {
            "accuracy": percent("correct", "concepts"),
            "accuracy-other-image": percent("control", "concepts") if size > 1 else None,
            "attention-hits": percent("hits", "located"),
            "attention-hits-chance": percent("chance", "located"),
        },
        "protocol": {
            "split": spec.name,
            "images": size,
            "concepts": totals["concepts"],
            "concepts_with_boxes": totals["located"],
            "vocabulary": len(method.concepts.names),
        },
    }


def _regions(method: "MMCDet", samples: Sequence[Sample]) -> Regions:
    indices, canvases = zip(*on_canvases(samples), strict=True)
    with method.detector.precision():
        regions = Regions.join(list(map(method.find_regions, canvases)))
    return regions[torch.from_numpy(np.concatenate(indices).argsort())]


def _true_boxes(objects: Sequence[Annotation], concept: str, sample: Sample) -> torch.Tensor:
    """(N, 4) xyxy, as fractions of the image's sides."""
    named = [box["bbox"] for box in objects if normalize_name(box["name"]) == concept]
    boxes = torch.tensor(named).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    return boxes / torch.tensor(sample.original_size[::-1] * 2)
