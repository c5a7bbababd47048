"""Turning Detic's published R50 checkpoints, C4 and CenterNet2, into ours."""

import re
from collections.abc import Mapping
from pathlib import Path

import torch
from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES
from detectron2.data.datasets.lvis_v1_categories import LVIS_CATEGORIES

from mmcdet.checkpoints.checkpoint import (
    Checkpoint,
    read_tensors,
    student_content,
    write_checkpoint,
)
from mmcdet.checkpoints.imagenet import from_torchvision
from mmcdet.config import load_config, stage_config
from mmcdet.modeling.detector import build_detector
from mmcdet.utils.errors import UserError

CONFIGS = {"C4": "mmcdet/ovcoco_r50_c4_clip.yaml", "CenterNet2": "mmcdet/ovlvis_centernet2.yaml"}
VOCABULARIES = [
    [category["name"] for category in COCO_CATEGORIES if category["isthing"]],
    [category["name"] for category in sorted(LVIS_CATEGORIES, key=lambda c: c["id"])],
]
UNUSED = re.compile(
    r"^text_encoder\.|\.base\.fc\.|num_batches_tracked$|\.cell_anchors\.|^pixel_(mean|std)$"
    r"|\.freq_weight$|\.zs_weight$"
)
RENAMED = [
    (r"^roi_heads\.res5\.", "roi_heads.stages.0.head.res5."),
    (r"^roi_heads\.box_head\.(\d)\.", r"roi_heads.stages.\1.head."),
    (r"^roi_heads\.box_predictor\.(?=\D)", "roi_heads.box_predictor.0."),
    (r"^roi_heads\.box_predictor\.(\d)\.cls_score\.", r"roi_heads.stages.\1.classifier."),
    (r"^roi_heads\.box_predictor\.(\d)\.bbox_pred\.", r"roi_heads.stages.\1.regressor."),
    (r"^roi_heads\.mask_head\.", "roi_heads.mask_head.network."),
    (r"^proposal_generator\.centernet_head\.bbox_tower\.", "proposal_generator.tower."),
]
RESNET_PREFIX, HEAD_PREFIX = "backbone.bottom_up.base.", "proposal_generator.centernet_head."
POOLED_SHAPE = (256, 7, 7)


def import_detic(source: Path, output: Path) -> str:
    """Gives a description of what was found."""
    content = read_tensors(source)
    weights = content.get("model", content) if isinstance(content, dict) else None
    if not isinstance(weights, dict) or not any(str(k).endswith("zs_weight") for k in weights):
        raise UserError(f"{source} is not one of Detic's checkpoints: it has no class vectors.")
    first, *others = (value for key, value in weights.items() if key.endswith("zs_weight"))
    if not all(torch.equal(first, other) for other in others):
        raise UserError(
            f"{source} has different class vectors in its stages, which Detic's do not."
        )
    vectors = first.T[:-1].float().contiguous()  # the last column is the background's
    names = next((names for names in VOCABULARIES if len(names) == len(vectors)), None)
    if names is None:
        raise UserError(
            f"{source} has {len(vectors)} classes. Only COCO's and LVIS v1's are known."
        )

    kind = "CenterNet2" if any(key.startswith(HEAD_PREFIX) for key in weights) else "C4"
    as_detic = ["MODEL.WEIGHTS", "", "TEST.DTYPE", "float32"]  # its scores are of float32
    cfg = stage_config(load_config(CONFIGS[kind], as_detic), "boxes")
    detector = build_detector(cfg, vectors.shape[1])
    try:
        converted = _converted(weights, kind)
    except (KeyError, RuntimeError) as error:
        raise UserError(
            f"{source} is not Detic's {kind} R50 model: {error} does not fit."
        ) from error
    Checkpoint(source, {}).restore(detector, converted, "Only Detic's R50 models can be imported.")
    detector.set_vocabulary(names, vectors)
    saw = {"datasets": [f"whatever Detic's {source.name} saw"], "boxes_of": None}
    # Detic's caption models are tagged with the test classes' names, and the file does not say.
    write_checkpoint(output, student_content(cfg, detector, saw | {"test_names_in_concepts": None}))
    return f"{kind} with {len(names):,} classes"


def _converted(weights: Mapping[str, torch.Tensor], kind: str) -> dict[str, torch.Tensor]:
    ours = {}
    for key, value in weights.items():
        if UNUSED.search(key):
            continue
        if key.startswith(RESNET_PREFIX):
            key = "backbone.bottom_up." + from_torchvision(key.removeprefix(RESNET_PREFIX))
        for pattern, replacement in RENAMED:
            key = re.sub(pattern, replacement, key)
        if key.endswith(".fc1.weight"):  # ours reads the pooled map channels last
            value = value.unflatten(1, POOLED_SHAPE).permute(0, 2, 3, 1).flatten(1)
        ours[key] = value
    if kind == "CenterNet2":
        for part in ("weight", "bias"):
            outputs = [ours.pop(f"{HEAD_PREFIX}{name}.{part}") for name in ("bbox_pred", "agn_hm")]
            ours[f"proposal_generator.output.{part}"] = torch.cat(outputs)
        scales = [ours.pop(f"{HEAD_PREFIX}scales.{level}.scale") for level in range(5)]
        ours["proposal_generator.scales"] = torch.cat(scales)
    return ours
