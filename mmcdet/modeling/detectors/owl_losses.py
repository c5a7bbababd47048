"""OWL's losses on boxes. The assignment has fixed shapes, and reads nothing back from the device.

Shapes: B images, P patches, G true boxes, K classes. Boxes are xyxy fractions of the square.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F

from mmcdet.modeling.ops.boxes import has_area, in_bounded_memory, paired_giou, paired_iou, take

ROUNDS = 4
NEGATIVE_WEIGHT = 0.75
L1_WEIGHT, GIOU_WEIGHT = 5.0, 2.0
SCORE_COST = 2.0


@torch.no_grad()
def match(
    logits: torch.Tensor, boxes: torch.Tensor, truth: torch.Tensor, labels: torch.Tensor
) -> torch.Tensor:
    """logits (B, P, K), boxes (B, P, 4), truth (B, G, 4), labels (B, G) -> patches (B, G), or -1.

    Each round, a box takes its best free patch, unless another wants that one more. Unlike the
    Hungarian algorithm this runs on the device, and it differs only where boxes compete.
    """
    corner_pairs = 4 * truth.shape[1] * boxes.shape[1]
    return in_bounded_memory(_match, corner_pairs, logits, boxes, truth, labels)[0]


def _match(
    logits: torch.Tensor, boxes: torch.Tensor, truth: torch.Tensor, labels: torch.Tensor
) -> tuple[torch.Tensor]:
    gaps = (truth[:, :, None] - boxes[:, None]).abs().sum(dim=3)
    gains = GIOU_WEIGHT * paired_giou(truth[:, :, None], boxes[:, None]) - L1_WEIGHT * gaps
    gains = gains + SCORE_COST * take(logits.transpose(1, 2), labels).sigmoid()
    gains = gains.masked_fill(~has_area(truth)[..., None], -torch.inf)
    owners = torch.arange(truth.shape[1], device=truth.device)
    patches = torch.full_like(owners, -1).expand(len(truth), -1)
    for _ in range(ROUNDS):
        best, wanted = gains.max(dim=2)
        bids = torch.full_like(gains, -torch.inf).scatter(2, wanted[..., None], best[..., None])
        highest, winners = bids.max(dim=1)
        has_won = (winners.gather(1, wanted) == owners) & best.isfinite()
        patches = wanted.where(has_won, patches)
        gains = gains.masked_fill(has_won[..., None] | highest.isfinite()[:, None], -torch.inf)
    return (patches,)


def owl_sums(
    logits: torch.Tensor,
    patches: torch.Tensor,
    own: torch.Tensor,
    truth: torch.Tensor,
    labels: torch.Tensor,
    counted: torch.Tensor | None = None,
) -> dict[str, torch.Tensor]:
    """`patches` are what `match` gives, and `own` (B, G, 4) their boxes.

    A matched patch's target is its IoU, as in VarifocalNet. Negatives count only where `counted`,
    which broadcasts to the logits, is 1.
    """
    is_matched, patches = patches >= 0, patches.clamp(min=0)
    places = patches * logits.shape[2] + labels
    fits = paired_iou(own.detach(), truth) * is_matched
    targets = torch.zeros_like(logits).flatten(1).scatter_add(1, places, fits).view_as(logits)
    weights = NEGATIVE_WEIGHT * logits.detach().sigmoid().square()
    if counted is not None:
        weights = weights * counted
    weights = weights.where(targets == 0, 1)
    return {
        "cls": F.binary_cross_entropy_with_logits(logits, targets, weights, reduction="sum"),
        "l1": ((own - truth).abs().sum(dim=2) * is_matched).sum(),
        "giou": ((1 - paired_giou(own, truth)) * is_matched).sum(),
        "boxes": is_matched.sum().float(),
    }


def owl_losses(totals: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    count = totals["boxes"].detach().clamp(min=1)
    weights = {"cls": 1.0, "l1": L1_WEIGHT, "giou": GIOU_WEIGHT}
    return {f"loss_{name}": weight * totals[name] / count for name, weight in weights.items()}
