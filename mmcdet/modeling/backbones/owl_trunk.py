"""OWL's vision transformer, from transformers' own modules. OWLv2's computes the same.

Shapes: B images, P patches, C width.
"""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.modeling import Backbone
from torch import nn

from mmcdet.modeling.backbones.feature_cache import FeatureCache
from mmcdet.utils.errors import UserError

MOST_PATCHES = 16_384
QUICK_GELU_SLOPE = 1.702


def vision_config(cfg: CfgNode) -> Any:
    from transformers import OwlViTVisionConfig

    owl, side = cfg.MODEL.OWL, cfg.INPUT.SQUARE.SIDE
    if not side or side % owl.PATCH or (side // owl.PATCH) ** 2 > MOST_PATCHES:
        raise UserError(
            f"INPUT.SQUARE.SIDE is {side}. OWL needs a multiple of its patch, {owl.PATCH}, "
            f"that makes at most {MOST_PATCHES:,} patches."
        )
    return OwlViTVisionConfig(
        hidden_size=owl.WIDTH,
        intermediate_size=owl.FEEDFORWARD,
        num_hidden_layers=owl.LAYERS,
        num_attention_heads=owl.HEADS,
        image_size=owl.SIDE,
        patch_size=owl.PATCH,
        hidden_act=owl.ACTIVATION,
        layer_norm_eps=owl.NORM_EPS,
        attn_implementation="sdpa",
    )


class QuickGelu(nn.Module):
    """x sigmoid(1.702 x), in place. transformers' makes three copies of a block's widest tensor."""

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return F.silu(values.mul_(QUICK_GELU_SLOPE), inplace=True).div_(QUICK_GELU_SLOPE)


class OwlTrunk(Backbone):
    """Gives `patches` (B, P, C). Only its last `tuned_blocks` learn."""

    def __init__(self, config: Any, tuned_blocks: int, cache_gb: float, cache_dtype: str) -> None:
        from transformers.models.owlvit import modeling_owlvit as owlvit

        super().__init__()
        depth, width, eps = config.num_hidden_layers, config.hidden_size, config.layer_norm_eps
        self.embeddings = owlvit.OwlViTVisionEmbeddings(config)
        self.pre_layernorm = nn.LayerNorm(width, eps)
        self.layers = nn.ModuleList(owlvit.OwlViTEncoderLayer(config) for _ in range(depth))
        self.post_layernorm = nn.LayerNorm(width, eps)
        self.layer_norm = nn.LayerNorm(width, eps)
        self.num_frozen = max(depth - tuned_blocks, 0)
        self.requires_grad_(False).layers[self.num_frozen :].requires_grad_()
        if config.hidden_act == "quick_gelu":
            for layer in self.layers:
                layer.get_submodule("mlp").add_module("activation_fn", QuickGelu())
        self._in_16_bits: dict[Any, nn.Module] = {}
        self.cache = None
        if cache_gb:
            self.cache = FeatureCache(cache_gb, ["states"], cache_dtype, torch.float32)

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        if self.cache is None:
            states = self._frozen_part(images)["states"]
        else:
            frozen = nn.ModuleList([self.embeddings, self.pre_layernorm])
            frozen += self.layers[: self.num_frozen]
            states = self.cache(images, self._frozen_part, frozen)["states"]
        states = states[:, :, 0].transpose(1, 2)
        for layer in self.layers[self.num_frozen :]:
            states = layer(states, None)
        states = self.post_layernorm(states)
        return {"patches": self.layer_norm(states[:, 1:] * states[:, :1])}

    def _frozen_part(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        """The class token and the patches, as a map (B, C, 1, 1 + P)."""
        is_resized = bool(images.shape[2] != self.embeddings.config.image_size)
        states = self.pre_layernorm(self.embeddings(images, interpolate_pos_encoding=is_resized))
        for layer in self._frozen_blocks(images.device):
            states = layer(states, None)
        return {"states": states.transpose(1, 2)[:, :, None]}

    def _frozen_blocks(self, device: torch.device) -> Any:
        """Under autocast, a copy with 16-bit matrices, which would otherwise be cast every time."""
        blocks = self.layers[: self.num_frozen]
        if torch.compiler.is_compiling() or not torch.is_autocast_enabled(device.type):
            return blocks
        dtype = torch.get_autocast_dtype(device.type)
        key = device, dtype, self.pre_layernorm.weight._version  # loading weights raises it
        if key not in self._in_16_bits:
            self._in_16_bits = {key: copy.deepcopy(blocks)}
            for module in self._in_16_bits[key].modules():
                if isinstance(module, nn.Linear):
                    module.to(dtype)
        return self._in_16_bits[key]
