"""A detector as one ONNX graph, from a picture's own pixels to its final boxes.

The graph is traced, and sizes are tensors in it. Whatever turns one into a Python number, such as
`len` or `min`, fixes the traced picture's size, so the exported graph is tried on another.
"""

import importlib.util
import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from mmcdet.inference.detector import Classes, Detector, Question
from mmcdet.inference.traced_resizing import resized, squared
from mmcdet.modeling.detector import Finder, Images, sharing_trunks
from mmcdet.modeling.ops.boxes import clip_boxes
from mmcdet.modeling.ops.pyramid_pooler import PyramidPooler
from mmcdet.modeling.ops.selection import top_indices
from mmcdet.utils.errors import UserError
from mmcdet.utils.files import replacing

OPSET = 17
OUTPUTS = ("boxes", "scores", "class_ids")
PROBE = "features"  # an output only while the graph is checked
TRACED_SIZE, TRIED_SIZE = (300, 400), (370, 210)
TOLERANCE = 0.01


def _limits(height: Any, width: Any) -> torch.Tensor:
    return torch.stack([torch.as_tensor(side) for side in (width, height) * 2]).float()


class _Graph(nn.Module):
    def __init__(self, questions: Sequence[Question], count: int) -> None:
        super().__init__()
        self.questions = questions
        self.detectors = nn.ModuleList(question.model.detector for question in questions)
        self.count = count

    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """(H, W, 3) uint8 RGB -> `OUTPUTS`, and `PROBE`"""
        maps: list[torch.Tensor] = []
        backbone = self.questions[0].model.detector.backbone
        with backbone.register_forward_hook(lambda *call: maps.extend(call[2].values())):
            parts = []
            for first, *others in sharing_trunks(self.questions, lambda own: own.model.detector):
                finder, size = self._finder(first, image)
                parts.append(self._answer(first, finder, size, image))
                for other in others:
                    own = other.model.detector.finder_from(finder)
                    parts.append(self._answer(other, own, size, image))
        boxes, scores, class_ids = (torch.cat(column) for column in zip(*parts, strict=True))
        best = top_indices(scores, self.count)
        return boxes[best], scores[best], class_ids[best], torch.cat([m.flatten() for m in maps])

    def _finder(self, question: Question, image: torch.Tensor) -> tuple[Finder, tuple[Any, Any]]:
        """Also gives the picture's height and width, as the detector sees it."""
        detector, sizes = question.model.detector, question.model.cfg.INPUT
        if sizes.SQUARE.SIDE:
            pixels, size = squared(image, sizes.SQUARE.SIDE, sizes.SQUARE.PAD)
        else:
            pixels = resized(image, sizes.MIN_SIZE_TEST, sizes.MAX_SIZE_TEST)
            size = pixels.shape[1], pixels.shape[2]
        pixels = pixels.flip(0) if sizes.FORMAT == "BGR" else pixels
        pixels = (pixels - detector.pixel_mean) / detector.pixel_std
        if not sizes.SQUARE.SIDE:
            padded = list(size)
            for multiple in (sizes.PAD_MULTIPLE_TEST, detector.size_divisibility):
                padded = [(side + multiple - 1) // multiple * multiple for side in padded]
            pixels = F.pad(pixels, (0, padded[1] - size[1], 0, padded[0] - size[0]))
        (finder,) = detector.batch_finders(Images(pixels[None], _limits(*size)[None, None], [size]))
        return finder, size

    def _answer(
        self, question: Question, finder: Finder, size: tuple[Any, Any], image: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        count = question.model.detector.detections_per_image
        found = finder.find(question.vectors, count, with_masks=False)
        down, across = (torch.as_tensor(image.shape[i]) / s for i, s in enumerate(size))
        boxes = found.pred_boxes.tensor * torch.stack([across, down, across, down])
        boxes = clip_boxes(boxes, _limits(image.shape[0], image.shape[1]))
        is_shown = (found.scores >= question.threshold) & (boxes[:, 2:] > boxes[:, :2]).all(dim=1)
        rows = is_shown.nonzero()[:, 0]
        return boxes[rows], found.scores[rows], question.class_ids[found.pred_classes[rows]]


def export_onnx(
    detector: Detector, classes: Classes | None, threshold: float | None, path: Path
) -> list[str]:
    """Gives the classes, which the file's metadata lists too."""
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        raise UserError("Exporting needs two more packages: pip install onnx onnxruntime")
    import onnx

    names, questions = detector.questions(classes, threshold)
    parts = (part for question in questions for part in question.model.detector.modules())
    if any(isinstance(getattr(part, "pooler", None), PyramidPooler) for part in parts):
        raise UserError(
            "Box heads on a pyramid, as in CenterNet2's cascade, cannot be exported. The other "
            "detectors can."
        )
    graph = _Graph(questions, detector.model.detections_per_image).eval()
    traced, other = (
        np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
        for size in (TRACED_SIZE, TRIED_SIZE)
    )
    with replacing(path) as scratch, torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            graph,
            (torch.from_numpy(traced),),
            str(scratch),
            input_names=["image"],
            output_names=[*OUTPUTS, PROBE],
            dynamic_axes={"image": {0: "height", 1: "width"}, PROBE: {0: "values"}}
            | {name: {0: "found"} for name in OUTPUTS},
            opset_version=OPSET,
            dynamo=False,
        )
        _check(scratch, other, graph(torch.from_numpy(other))[-1].numpy())
        model = onnx.load(scratch, "protobuf")
        del model.graph.output[-1]
        onnx.helper.set_model_props(model, {"classes": json.dumps(names)})
        onnx.save(model, scratch, "protobuf")
    return names


def _check(path: Path, image: np.ndarray, expected: np.ndarray) -> None:
    """Some of timm's backbones keep the traced size. Made-up pixels may show no object at all, so
    it is their features that are compared."""
    import onnxruntime

    try:
        *_, probe = onnxruntime.InferenceSession(path).run(None, {"image": image})
    except Exception as error:  # ONNX Runtime's errors share no other base
        raise UserError(f"This model cannot be exported for other sizes: {error}") from error
    if (
        probe.shape != expected.shape
        or abs(probe - expected).max() > TOLERANCE * abs(expected).max()
    ):
        raise UserError("This backbone cannot be exported: at other sizes, its features are wrong.")
