"""timm's plain vision transformers, such as DINOv2 and SigLIP 2, as Detectron2 backbones.

Shapes: B images, H x W patches, C width.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from torch import nn

from mmcdet.modeling.backbones.feature_cache import FeatureCache, Features
from mmcdet.modeling.backbones.timm_backbone import timm_model
from mmcdet.modeling.ops.padding import picture_sides
from mmcdet.utils.errors import UserError

MOST_PATCHES = 65_536  # of a canvas; attention takes their square


class VitBackbone(Backbone):
    """Gives `block<n>` (B, C, H, W), the normalised states after block n, counted from 1.

    Attention is global, so padding would reach every patch. It is masked, and each picture gets the
    position embedding of its own size (bicubic, with no smoothing). A picture's maps are then the
    same on any canvas.
    """

    def __init__(
        self,
        vit: Any,  # timm's VisionTransformer
        blocks: Sequence[int],
        freeze_at: int = 5,
        cache_gb: float = 0.0,
        cache_dtype: str = "float32",
    ) -> None:
        super().__init__()
        depth = len(vit.blocks)
        if not blocks or not set(blocks) <= set(range(1, depth + 1)):
            raise UserError(f"MODEL.TIMM.VIT_BLOCKS is {blocks}. List some of 1 to {depth}.")
        if cache_gb and freeze_at < 5:
            raise UserError("MODEL.BACKBONE.CACHE_GB needs FREEZE_AT 5. Or set it to 0.")
        self.names = {number: f"block{number}" for number in sorted(blocks)}
        self.patch: int = vit.patch_embed.patch_size[0]
        vit.blocks = vit.blocks[: max(blocks)]
        vit.attn_pool = vit.fc_norm = vit.head = None
        self.vit = vit.requires_grad_(freeze_at < 1)
        for part in (*vit.blocks[max(freeze_at - 1, 0) * depth // 4 :], vit.norm):
            part.requires_grad_(freeze_at < 5)
        names = list(self.names.values())
        self.cache = FeatureCache(cache_gb, names, cache_dtype) if cache_gb else None

    @property
    def size_divisibility(self) -> int:
        return self.patch

    def output_shape(self) -> dict[str, ShapeSpec]:
        shape = ShapeSpec(channels=self.vit.embed_dim, stride=self.patch)
        return dict.fromkeys(self.names.values(), shape)

    def train(self, mode: bool = True) -> "VitBackbone":
        super().train(mode)
        for block in self.vit.blocks:  # a frozen one drops nothing out
            block.train(mode and any(weight.requires_grad for weight in block.parameters()))
        return self

    def forward(self, images: torch.Tensor) -> Features:
        height, width = images.shape[2:]
        if not torch.jit.is_tracing() and height * width > MOST_PATCHES * self.patch**2:
            raise UserError(
                f"{width}x{height} pixels are over {MOST_PATCHES:,} patches of the vision "
                "transformer. Lower the sizes under INPUT."
            )
        if self.cache is None:
            return self._compute(images)
        return self.cache(images, self._compute, self.vit, self.patch)

    def _compute(self, images: torch.Tensor) -> Features:
        vit = self.vit
        patches = vit.patch_embed.proj(images)
        rows, columns = (
            torch.arange(side, device=images.device) + 0.5 for side in patches.shape[2:]
        )
        heights, widths = (sides[:, None, None] for sides in picture_sides(images, self.patch))
        # (B, H, W, 2): each patch's place in its picture, from 0 to 1
        places = torch.stack(torch.broadcast_tensors(columns / widths, rows[:, None] / heights), 3)
        is_inside = (places < 1).all(dim=3)

        prefix = torch.cat([vit.pos_embed[:, :0], *self._prefix_tokens()], dim=1)
        own = 0 if vit.no_embed_class else vit.num_prefix_tokens
        prefix = prefix + vit.pos_embed[:, :own] if own else prefix
        grid = vit.pos_embed[:, own:].unflatten(1, vit.patch_embed.grid_size).permute(0, 3, 1, 2)
        grid = grid.expand(places.shape[0], -1, -1, -1)
        positions = F.grid_sample(grid, 2 * places - 1, "bicubic", "border", align_corners=False)
        states = vit.patch_embed.norm(patches.flatten(2).transpose(1, 2))
        states = states + positions.flatten(2).transpose(1, 2)
        states = vit.norm_pre(torch.cat([prefix.expand(states.shape[0], -1, -1), states], dim=1))

        is_seen = F.pad(is_inside.flatten(1), (vit.num_prefix_tokens, 0), value=True)
        maps = {}
        for number, block in enumerate(vit.blocks, start=1):
            states = block(states, attn_mask=is_seen[:, None, None])
            if number in self.names:
                cells = vit.norm(states[:, vit.num_prefix_tokens :]).reshape(*places.shape[:3], -1)
                maps[self.names[number]] = (cells * is_inside[..., None]).permute(0, 3, 1, 2)
        return maps

    def _prefix_tokens(self) -> list[nn.Parameter]:
        return [token for token in (self.vit.cls_token, self.vit.reg_token) if token is not None]


@BACKBONE_REGISTRY.register()
def build_vit_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> VitBackbone:
    from timm.layers import PatchEmbed
    from timm.models import VisionTransformer

    vit, backbone = timm_model(cfg), cfg.MODEL.BACKBONE
    is_plain = type(vit) is VisionTransformer and type(vit.patch_embed) is PatchEmbed
    if not is_plain or vit.pos_embed is None:
        raise UserError(
            f"MODEL.TIMM.NAME: {cfg.MODEL.TIMM.NAME} is no plain vision transformer with learned "
            "positions, as DINOv2, CLIP's and SigLIP's are."
        )
    return VitBackbone(
        vit, cfg.MODEL.TIMM.VIT_BLOCKS, backbone.FREEZE_AT, backbone.CACHE_GB, cfg.TEST.DTYPE
    )
