"""A frozen CLIP ResNet that runs beside another backbone, only to name its regions."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from torch import nn

from mmcdet.modeling.backbones.feature_cache import FeatureCache, Features
from mmcdet.utils.errors import UserError

CLIP_MEAN, CLIP_STD = (122.77, 116.75, 104.09), (68.5, 66.63, 70.32)
SIDE_MULTIPLE, LEAST_ZOOM = 32, 0.25


class ClipTrunk(nn.Module):
    """From the detector's normalised images to the ResNet's last map, under the name `clip`."""

    factor: torch.Tensor  # (3, 1, 1) from the detector's normalisation to CLIP's
    shift: torch.Tensor

    def __init__(self, resnet: Any, cfg: CfgNode) -> None:
        """`resnet` is timm's. Its head is removed."""
        super().__init__()
        resnet.head = nn.Identity()
        self.resnet = resnet.requires_grad_(False).eval()
        self.zoom: float = cfg.MODEL.CLIP_NAMING.ZOOM
        if self.zoom < LEAST_ZOOM:
            raise UserError(f"MODEL.CLIP_NAMING.ZOOM must be at least {LEAST_ZOOM}.")
        self.stride: float = resnet.feature_info[-1]["reduction"] / self.zoom
        self.is_bgr = cfg.INPUT.FORMAT == "BGR"
        mean, std = (self._as_rgb(own) for own in (cfg.MODEL.PIXEL_MEAN, cfg.MODEL.PIXEL_STD))
        shift = (mean - torch.tensor(CLIP_MEAN)) / torch.tensor(CLIP_STD)
        self.register_buffer("factor", (std / torch.tensor(CLIP_STD))[:, None, None], False)
        self.register_buffer("shift", shift[:, None, None], False)
        cache_gb = cfg.MODEL.BACKBONE.CACHE_GB
        self.cache = FeatureCache(cache_gb, ["clip"], cfg.TEST.DTYPE) if cache_gb else None

    def _as_rgb(self, values: Sequence[float]) -> torch.Tensor:
        return torch.tensor(values[::-1] if self.is_bgr else values).float()

    def train(self, mode: bool = True) -> "ClipTrunk":
        return super().train(False)

    def forward(self, images: torch.Tensor) -> Features:
        images = (images.flip(1) if self.is_bgr else images) * self.factor + self.shift
        images = F.interpolate(images, scale_factor=self.zoom, mode="bilinear")
        below, beside = (-side % SIDE_MULTIPLE for side in images.shape[2:])
        images = F.pad(images, (0, beside, 0, below))
        if self.cache is None:
            return self._compute(images)
        return self.cache(images, self._compute, self.resnet)

    def _compute(self, images: torch.Tensor) -> Features:
        return {"clip": self.resnet(images)}
