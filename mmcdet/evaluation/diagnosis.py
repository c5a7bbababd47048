"""Why a class scores as it does: is it proposed, and is it named rightly when it is pointed out?"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torchvision.ops import box_convert

from mmcdet.data.samples import Sample
from mmcdet.evaluation.crowding import holding_pairs, overlaps
from mmcdet.modeling.detector import Finder
from mmcdet.text.concepts import concept_of
from mmcdet.text.names import normalize_name
from mmcdet.utils.devices import send

PROPOSALS = 100
RECALL_IOU = 0.5
CONFUSIONS_SHOWN = 3


def _is_proposed(boxes: torch.Tensor, proposals: torch.Tensor) -> np.ndarray:
    true, proposed = (
        box_convert(own.double(), "xyxy", "xywh").numpy() for own in (boxes, proposals)
    )
    is_found = np.zeros(len(true), bool)
    for rows, columns in holding_pairs(true, proposed):
        is_found[rows[overlaps(true[rows], proposed[columns]) >= RECALL_IOU]] = True
    return is_found


@dataclass
class Diagnosis:
    proposed: Counter[str] = field(default_factory=Counter)  # true boxes, by class
    named: Counter[tuple[str, str]] = field(default_factory=Counter)  # by true and given name

    def __add__(self, other: "Diagnosis") -> "Diagnosis":
        return Diagnosis(self.proposed + other.proposed, self.named + other.named)

    def add_image(
        self,
        finder: Finder,
        sample: Sample,
        names: Sequence[str],
        vectors: torch.Tensor,
        crowding: int = 0,
    ) -> None:
        """Over the sample's boxes of the classes `names`, whose vectors these are.

        In crowded data, the `crowding` best proposals count.
        """
        asked = set(names)
        rows = [row for row, name in enumerate(sample.text.box_names) if name in asked]
        if not rows:
            return
        boxes = sample.boxes[rows]
        guesses = finder.name(send(boxes, vectors.device), vectors).argmax(dim=1)
        found = _is_proposed(boxes, finder.proposals(vectors, max(PROPOSALS, crowding)).cpu())
        for row, is_found, guess in zip(rows, found.tolist(), guesses.tolist(), strict=True):
            self.proposed[sample.text.box_names[row]] += is_found
            self.named[sample.text.box_names[row], names[guess]] += 1

    def by_class(self, names: Sequence[str], saw: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        """In percent. What an imported model trained on is unknown, and None."""
        guesses: dict[str, Counter[str]] = {name: Counter() for name in names}
        for (name, guess), count in sorted(self.named.items()):
            guesses[name][guess] = count
        boxes = {normalize_name(name): count for name, count in saw.get("boxes", {}).items()}
        is_known, rows = saw["boxes_of"] is not None, {}
        for name, given in guesses.items():
            total, right = given.total(), given.pop(name, 0)
            rows[name] = {
                "training_boxes": boxes.get(normalize_name(name), 0 if is_known else None),
                "caption_mentions": saw.get("mentions", {}).get(
                    concept_of(name), 0 if is_known else None
                ),
                "test_boxes": total,
                "proposal_recall": 100 * self.proposed[name] / total if total else None,
                "naming_accuracy": 100 * right / total if total else None,
                "confused_with": {
                    other: 100 * count / total
                    for other, count in given.most_common(CONFUSIONS_SHOWN)
                },
            }
        return rows
