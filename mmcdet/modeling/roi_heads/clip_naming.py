"""CLIP's own naming of regions, from its frozen ResNet's last map (F-VLM).

Shapes: N boxes, K classes, R reference names, T tokens of a box, C channels, H heads, D text width.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from torch import nn

from mmcdet.modeling.backbones.clip_trunk import ClipTrunk
from mmcdet.modeling.backbones.timm_backbone import timm_model
from mmcdet.modeling.classifier import full_precision, sigmoid_
from mmcdet.modeling.ops.roi_align import box_means, roi_pooler
from mmcdet.utils.errors import UserError

FEATURE, STRIDE, BINS = "res5", 32, 7
SAME_NAME_COSINE = 0.9999


class ClipNamer(nn.Module):
    """A class's softmax runs over fixed reference names, where F-VLM's runs over those that are
    asked for. Asked for alone, a class would otherwise always get probability 1."""

    references: torch.Tensor  # (R, D)
    trained: torch.Tensor  # (classes with boxes, D)

    @configurable
    def __init__(
        self,
        *,
        pool: Any,  # timm's AttentionPool2d
        reference_names: Sequence[str],
        attend: bool,
        temperature: float,
        trained_weight: float,
        other_weight: float,
        trunk: ClipTrunk | None = None,  # if the backbone is not CLIP's
    ) -> None:
        super().__init__()
        self.pool: Any = pool.requires_grad_(False)
        self.reference_names = tuple(map(str, reference_names))
        self.trunk = trunk
        self.feature = "clip" if trunk else FEATURE
        self.stride: float = trunk.stride if trunk else STRIDE
        self.attend = attend
        self.temperature = temperature
        self.trained_weight = trained_weight
        self.other_weight = other_weight
        for name in ("references", "trained"):
            self.register_buffer(name, torch.zeros(0, self.pool.proj.out_features), False)

    @classmethod
    def from_config(cls, cfg: CfgNode, text_width: int) -> dict[str, Any]:
        model, naming = cfg.MODEL, cfg.MODEL.CLIP_NAMING
        is_beside = bool(naming.TIMM.NAME)
        has_maps = is_beside or (
            model.BACKBONE.FREEZE_AT >= 5 and FEATURE in model.TIMM.OUT_FEATURES
        )
        resnet = None
        if has_maps and cfg.TEXT.ENCODER == "clip" and not cfg.TEXT.TRAINABLE:
            width = {} if model.TIMM.PRETRAINED else {"num_classes": text_width}
            resnet = timm_model(cfg, naming.TIMM if is_beside else None, **width)
        pool = getattr(resnet, "head", None)
        if pool is None or not hasattr(pool, "pos_embed") or pool.proj.out_features != text_width:
            raise UserError(
                "MODEL.CLIP_NAMING needs one of timm's CLIP ResNets, as its TIMM.NAME or as the "
                "backbone up to res5, and the text encoder of the same CLIP, both frozen. "
                "Or set MODEL.CLIP_NAMING.ENABLED false."
            )
        return {
            "pool": pool,
            "reference_names": naming.REFERENCE_NAMES,
            "attend": naming.POOL == "attention",
            "temperature": naming.TEMPERATURE,
            "trained_weight": naming.TRAINED_WEIGHT,
            "other_weight": naming.OTHER_WEIGHT,
            "trunk": ClipTrunk(resnet, cfg) if is_beside else None,
        }

    def set_references(self, trained: torch.Tensor, everyday: torch.Tensor) -> None:
        self.trained = trained
        self.references = torch.cat([trained, everyday[~_is_among(everyday, trained)]])

    def embed(self, features: Mapping[str, torch.Tensor], boxes: torch.Tensor) -> torch.Tensor:
        """One image's maps and boxes (N, 4) -> (N, D) unit vectors"""
        maps, pool = features[self.feature], self.pool
        if self.attend:
            vectors = attention_pool(pool, roi_pooler(maps, boxes[None], self.stride, BINS)(maps))
        else:
            vectors = pool.proj(pool.v(box_means(maps, boxes[None], self.stride)))
        return F.normalize(vectors.float())

    def blend(
        self,
        probabilities: torch.Tensor,
        regions: torch.Tensor,
        boxes: torch.Tensor,
        class_vectors: torch.Tensor,
    ) -> torch.Tensor:
        """The detector's probabilities (N, K) to the power 1 - w, times CLIP's to the power w.

        A box of under two cells takes the name of what lies around it: a wheel is called a bus.
        Only box labels teach otherwise, so for the other classes it counts for less.
        """
        with full_precision(regions):
            logits = regions @ class_vectors.T / self.temperature
            total = (regions @ self.references.T / self.temperature).logsumexp(dim=1, keepdim=True)
        odds = (logits - total).exp()
        clip = odds.where(_is_among(class_vectors, self.references), sigmoid_(logits - total))
        is_trained = _is_among(class_vectors, self.trained)
        weights = torch.where(is_trained, self.trained_weight, self.other_weight)
        sides = ((boxes[:, 2:3] - boxes[:, :1]) * (boxes[:, 3:] - boxes[:, 1:2])).sqrt()
        trust = (sides / (2 * self.stride)).clamp(max=1).maximum(is_trained.float())
        return probabilities ** (1 - weights) * clip**weights * trust


def _is_among(vectors: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    return (vectors @ others.T > SAME_NAME_COSINE).any(dim=1)


def attention_pool(pool: Any, maps: torch.Tensor) -> torch.Tensor:
    """timm's `AttentionPool2d` on (N, C, 7, 7) -> (N, D), in a twentieth of the arithmetic.

    There is one query, so the key and value projections move from the tokens onto it and onto
    their weighted sum. The keys' bias shifts all logits alike.
    """
    cells = maps.permute(0, 2, 3, 1).flatten(1, 2)
    tokens = torch.cat([cells.mean(dim=1, keepdim=True), cells], dim=1) + pool.pos_embed
    keys, values = (
        layer.weight.view(pool.num_heads, pool.head_dim, -1) for layer in (pool.k, pool.v)
    )
    query = pool.q(tokens[:, 0]).view(-1, pool.num_heads, pool.head_dim) * pool.scale
    probes = (query.transpose(0, 1) @ keys).transpose(0, 1)  # (N, H, C)
    weights = (probes @ tokens.transpose(1, 2)).softmax(dim=2)  # (N, H, T)
    mixed = (weights @ tokens).transpose(0, 1) @ values.transpose(1, 2)
    return pool.proj(mixed.transpose(0, 1).flatten(1) + pool.v.bias)
