"""CenterNet2's proposals: a class-agnostic heatmap of object centres, and a box from each cell.

Shapes: B images, A cells over all levels, G true boxes of an image. Boxes are xyxy pixels.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from torch import nn

from mmcdet.modeling.ops.boxes import (
    areas,
    by_certainty,
    centres_of,
    has_area,
    in_bounded_memory,
    lie_in,
    take,
)
from mmcdet.modeling.ops.selection import Proposals, batch_after_nms
from mmcdet.modeling.proposals.dense import (
    best_by_level,
    by_cell,
    cell_centres,
    conv_tower,
    small_conv,
)
from mmcdet.modeling.registries import shapes_of
from mmcdet.utils.errors import UserError

PRIOR = 0.01
FIRST_DISTANCE = 8.0  # strides
EPSILON = 1e-4  # the least probability: of a proposal, of a target, and in the losses' logarithms
SQUARED_RADIUS_PER_AREA, LEAST_SQUARED_RADIUS = 2 / 81, 16
HEAT_POWER = 4  # a cell is a negative with the weight (1 - heat) to this power
POSITIVE_WEIGHT, NEGATIVE_WEIGHT = 0.125, 0.375
SURE_PROBABILITY = 0.85  # a false cell above this is probably an object with no box, and is spared
LEAST_SIDE = 0.01


@dataclass
class HeatmapOutputs:
    logits: torch.Tensor  # (B, A)
    distances: torch.Tensor  # (B, A, 4) to the left, top, right and bottom, in strides
    centres: torch.Tensor  # (A, 2) x, y
    levels: torch.Tensor  # (A,)
    level_sizes: list[int]


class HeatmapProposals(nn.Module):
    strides: torch.Tensor
    size_ranges: torch.Tensor
    # Detic divides these by a count over all GPUs, also those that hold captions.
    unshared_losses = ("loss_centernet_loc", "loss_centernet_agn_pos", "loss_centernet_agn_neg")
    compiled_methods = ("forward", "sums")

    @configurable
    def __init__(
        self,
        *,
        shapes: dict[str, ShapeSpec],
        size_ranges: Sequence[Sequence[float]],
        num_convs: int,
        pre_nms_topk: tuple[int, int],  # in testing, in training
        post_nms_topk: tuple[int, int],
        nms_threshold: float,
        background_weight: float = 1.0,
    ) -> None:
        super().__init__()
        if len(size_ranges) != len(shapes):
            raise UserError("MODEL.CENTERNET.SIZE_RANGES needs one range for each of IN_FEATURES.")
        self.in_features = list(shapes)
        channels = shapes[self.in_features[0]].channels
        self.tower = conv_tower(channels, num_convs)
        self.output = small_conv(channels, 5)  # four distances, and the heatmap
        self.output.bias = nn.Parameter(
            torch.tensor([FIRST_DISTANCE] * 4 + [math.log(PRIOR / (1 - PRIOR))])
        )
        self.scales = nn.Parameter(torch.ones(len(shapes)))
        self.level_strides = [shape.stride for shape in shapes.values()]
        self.register_buffer("strides", torch.tensor(self.level_strides).float(), False)
        self.register_buffer("size_ranges", torch.tensor(size_ranges).float(), False)
        self.pre_nms_topk = pre_nms_topk
        self.post_nms_topk = post_nms_topk
        self.nms_threshold = nms_threshold
        self.background_weight = background_weight

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        net = cfg.MODEL.CENTERNET
        shapes = shapes_of(net.IN_FEATURES, input_shape, "MODEL.CENTERNET.IN_FEATURES")
        return {
            "shapes": dict(zip(net.IN_FEATURES, shapes, strict=True)),
            "size_ranges": net.SIZE_RANGES,
            "num_convs": net.NUM_CONVS,
            "pre_nms_topk": (net.PRE_NMS_TOPK_TEST, net.PRE_NMS_TOPK_TRAIN),
            "post_nms_topk": (net.POST_NMS_TOPK_TEST, net.POST_NMS_TOPK_TRAIN),
            "nms_threshold": net.NMS_THRESH,
            "background_weight": net.BACKGROUND_WEIGHT,
        }

    def forward(self, features: Mapping[str, torch.Tensor]) -> HeatmapOutputs:
        maps = [self.output(self.tower(features[name])).float() for name in self.in_features]
        centres = [
            cell_centres(level.shape[2:], stride, level.device)
            for level, stride in zip(maps, self.level_strides, strict=True)
        ]
        levels = torch.cat([torch.full_like(c[:, 0], n).long() for n, c in enumerate(centres)])
        values = by_cell(maps)
        distances = (values[..., :4] * self.scales[levels, None]).relu()
        return HeatmapOutputs(
            values[..., 4], distances, torch.cat(centres), levels, [c.shape[0] for c in centres]
        )

    @torch.no_grad()
    def propose(
        self, outputs: HeatmapOutputs, limits: torch.Tensor, count: int | None = None
    ) -> Proposals:
        """They are not clipped to the image."""
        best = best_by_level(outputs.logits, outputs.level_sizes, self.pre_nms_topk[self.training])
        cells = torch.cat(best, dim=1)
        heat, centres = take(outputs.logits, cells).sigmoid(), outputs.centres[cells]
        pixels = take(outputs.distances, cells) * self.strides[outputs.levels[cells], None]
        start = centres - pixels[..., :2]
        boxes = torch.cat([start, (centres + pixels[..., 2:]).maximum(start + LEAST_SIDE)], dim=2)
        scores, count = heat.sqrt(), count or self.post_nms_topk[self.training]
        kept = batch_after_nms(boxes, scores, heat > EPSILON, self.nms_threshold, count)
        return Proposals.of(boxes, scores, *kept)

    def sums(
        self,
        outputs: HeatmapOutputs,
        truth: torch.Tensor,
        seeds: torch.Tensor,
        doubtful: torch.Tensor | None = None,
        certainties: torch.Tensor | None = None,
    ) -> dict[str, torch.Tensor]:
        """truth and doubtful (B, G, 4) are padded with zeros, and certainties is (B, G). Nothing
        is drawn at random."""
        points, strides = outputs.centres, self.strides[outputs.levels]
        heat, peaks, regresses, owners = in_bounded_memory(
            functools.partial(self._assign, points, strides, self.size_ranges[outputs.levels]),
            truth.shape[1] * len(points),
            *([truth] if certainties is None else [truth, certainties]),
        )
        p = outputs.logits.sigmoid().clamp(EPSILON, 1 - EPSILON)
        negatives = (1 - heat) ** HEAT_POWER * p**2 * (1 - p).log() * (p < SURE_PROBABILITY)
        if self.background_weight != 1:
            negatives = negatives.where(lie_in(points, truth), self.background_weight * negatives)
        if doubtful is not None:
            negatives = negatives * ~lie_in(points, doubtful)
        boxes = take(truth, owners)
        margins = torch.cat([points - boxes[..., :2], boxes[..., 2:] - points], dim=2)
        giou = _giou(outputs.distances, (margins / strides[:, None]).where(regresses[..., None], 1))
        regresses = by_certainty(regresses, certainties, owners)
        return {
            "centernet_agn_pos": -POSITIVE_WEIGHT * (peaks * (1 - p) ** 2 * p.log()).sum(),
            "centernet_agn_neg": -NEGATIVE_WEIGHT * negatives.sum(),
            "peaks": peaks.sum().float(),
            "centernet_loc": ((1 - giou) * regresses).sum(),
            "regressed": regresses.sum(),
        }

    @staticmethod
    def _assign(
        points: torch.Tensor,
        strides: torch.Tensor,
        size_ranges: torch.Tensor,
        truth: torch.Tensor,
        certainties: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, ...]:
        """Each cell's heat, the boxes that peak in it, whether it regresses one, and which. All are
        (B, A), and matrices without a stated shape are (B, G, A)."""
        exists, middles = has_area(truth)[..., None], centres_of(truth)[:, :, None]
        boxes = truth[:, :, None]
        steps, squares, is_inside = [], [], []
        for axis, places in enumerate(points.unbind(dim=1)):
            steps.append(
                ((places / strides).floor() - (middles[..., axis] / strides).floor()).abs()
            )
            squares.append((places - middles[..., axis]).square())
            is_inside.append((boxes[..., axis] < places) & (places < boxes[..., axis + 2]))
        cells_away = torch.maximum(*steps)
        half_diagonals = (boxes[..., 2:] - boxes[..., :2]).norm(dim=3) / 2
        low, high = size_ranges.unbind(dim=1)
        suits_level = (low <= half_diagonals) & (half_diagonals <= high) & exists
        radii = (SQUARED_RADIUS_PER_AREA * areas(boxes)).clamp(min=LEAST_SQUARED_RADIUS)
        spread = (squares[0] + squares[1]) * (cells_away > 0) / radii

        spread = spread.where(exists, torch.inf)
        peaks = (cells_away == 0) & suits_level
        if certainties is None:
            heat = spread.amin(dim=1).neg().exp()
        else:  # a box spares the negatives, peaks and claims cells only as far as it is certain
            certainties = certainties[..., None]
            spared = (certainties * (1 - (1 - spread.neg().exp()) ** HEAT_POWER)).amax(dim=1)
            heat = 1 - (1 - spared) ** (1 / HEAT_POWER)
            peaks, spread = peaks * certainties, spread - certainties.log()
        may_regress = (cells_away <= 1) & suits_level & is_inside[0] & is_inside[1]
        least, owners = spread.where(may_regress, torch.inf).min(dim=1)
        return heat.where(heat >= EPSILON, 0), peaks.sum(dim=1), least.isfinite(), owners

    def losses(self, totals: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        counts = {"loc": "regressed", "agn_pos": "peaks", "agn_neg": "peaks"}
        return {
            f"loss_centernet_{name}": totals[f"centernet_{name}"] / totals[count].clamp(min=1)
            for name, count in counts.items()
        }


def _giou(ours: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """Of boxes as distances (..., 4) from one point. CenterNet2 adds a cell to the IoU's terms."""

    def area(distances: torch.Tensor) -> torch.Tensor:
        return torch.mul(*(distances[..., :2] + distances[..., 2:]).unbind(dim=-1))

    shared, hull = area(torch.minimum(ours, wanted)), area(torch.maximum(ours, wanted))
    union = area(ours) + area(wanted) - shared
    return (shared + 1) / (union + 1) - (hull - union) / hull
