"""MMC-Det's fusion transformer: it reads a masked caption with some regions, and names the mask.

Shapes: I images, M masked copies of their captions, L text tokens, R regions, P preserved regions,
N = L + P, V vocabulary, D text width, W the teacher's width.
Masks are True where there is something, and False in the padding.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from torch import nn

from mmcdet.losses.grounding import masked_softmax
from mmcdet.modeling.classifier import TextClassifier
from mmcdet.modeling.regions import Regions
from mmcdet.text.encoders import Tokens
from mmcdet.utils.errors import UserError

BERT_EPS = 1e-12
BERT_INIT_STD = 0.02


class FusionLayer(nn.Module):
    """A BERT layer that also gives its first token's attention logits."""

    def __init__(self, width: int, heads: int, feedforward: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width)
        self.output = nn.Linear(width, width)
        self.attention_norm = nn.LayerNorm(width, BERT_EPS)
        self.feedforward = nn.Sequential(
            nn.Linear(width, feedforward), nn.GELU(), nn.Linear(feedforward, width)
        )
        self.feedforward_norm = nn.LayerNorm(width, BERT_EPS)
        self.dropout = nn.Dropout(dropout)

    def forward(
        self, tokens: torch.Tensor, is_token: torch.Tensor, first_only: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """(M, N, W), (M, N) -> states (M, N or 1, W), logits (M, heads, N)"""
        states = tokens[:, :1] if first_only else tokens
        query, key, value = (
            part.unflatten(2, (self.heads, -1)).transpose(1, 2)
            for part in (self.query(states), *self.key_value(tokens).chunk(2, dim=2))
        )
        mixed = F.scaled_dot_product_attention(
            query, key, value, is_token[:, None, None], self.dropout.p * self.training
        )
        mixed = self.output(mixed.transpose(1, 2).flatten(2))
        states = self.attention_norm(states + self.dropout(mixed))
        states = self.feedforward_norm(states + self.dropout(self.feedforward(states)))
        logits = (query[:, :, :1].float() * key).sum(dim=3) * key.shape[3] ** -0.5
        return states, logits


class FusionTeacher(nn.Module):
    @configurable
    def __init__(
        self,
        *,
        text_width: int,
        max_tokens: int,
        width: int,
        layers: int,
        heads: int,
        feedforward: int,
        dropout: float,
        attention: str,
        attention_layers: Sequence[int],
        scale: float,
    ) -> None:
        super().__init__()
        if width % heads:
            raise UserError(f"MMCDET.TEACHER.WIDTH ({width}) must be a multiple of its HEADS.")
        if not attention_layers or not all(0 < abs(n) <= layers for n in attention_layers):
            raise UserError(f"MMCDET.TEACHER.ATTENTION_LAYERS must be among 1 to {layers}, or -1.")
        self.attention_layers = [n - 1 if n > 0 else layers + n for n in attention_layers]
        self.attention = attention
        self.head_width = width // heads
        self.text_input = nn.Identity() if width == text_width else nn.Linear(text_width, width)
        self.positions = nn.Embedding(max_tokens, width)
        self.text_norm = nn.LayerNorm(width, BERT_EPS)
        self.region_input = nn.Linear(text_width, width)
        self.box_input = nn.Linear(4, width)
        self.region_norm = nn.LayerNorm(width, BERT_EPS)
        self.dropout = nn.Dropout(dropout)
        self.layers = nn.ModuleList(
            FusionLayer(width, heads, feedforward, dropout) for _ in range(layers)
        )
        self.head = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width, BERT_EPS))
        self.classifier = TextClassifier(width, text_width, scale)
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=BERT_INIT_STD)
            if isinstance(module, nn.Linear):
                nn.init.zeros_(module.bias)

    @classmethod
    def from_config(cls, cfg: CfgNode, text_width: int) -> dict[str, Any]:
        teacher = cfg.MMCDET.TEACHER
        return {
            "text_width": text_width,
            "max_tokens": cfg.TEXT.MAX_TOKENS,
            "width": teacher.WIDTH,
            "layers": teacher.LAYERS,
            "heads": teacher.HEADS,
            "feedforward": teacher.FEEDFORWARD,
            "dropout": teacher.DROPOUT,
            "attention": teacher.ATTENTION,
            "attention_layers": teacher.ATTENTION_LAYERS,
            "scale": cfg.MODEL.CLASSIFIER.SCALE,
        }

    def forward(
        self,
        copies: Tokens,
        mask_positions: torch.Tensor,
        image_of_copy: torch.Tensor,
        regions: Regions,
        preserved: torch.Tensor,
        most_preserved: int,
        vocabulary: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Gives logits (M, V) and Eq. 14's attention (M, attention layers, R).

        mask_positions and image_of_copy are (M,); preserved (I, R) is Eq. 13's union, outside
        which the attention is zero, and no image has more than `most_preserved` in it; vocabulary
        is (V, D).
        """
        length = copies.states.shape[1]
        text = self.text_norm(self.text_input(copies.states) + self.positions.weight[:length])
        # Positions are embedded by now, so order is free: the mask changes places with token 0.
        order = torch.arange(length, device=text.device).repeat(len(text), 1)
        order.scatter_(1, mask_positions[:, None], 0)
        order[:, 0] = mask_positions
        text = text.take_along_dim(order[..., None], dim=1)

        slots = preserved.byte().argsort(dim=1, descending=True, stable=True)
        slots = slots[:, : max(most_preserved, 1)]  # (I, P)
        visual = self.region_norm(
            self.region_input(regions.vectors.take_along_dim(slots[..., None], dim=1))
            + self.box_input(regions.boxes.take_along_dim(slots[..., None], dim=1))
        )
        is_region = preserved.gather(1, slots)[image_of_copy]

        states = self.dropout(torch.cat([text, visual.index_select(0, image_of_copy)], dim=1))
        is_token = torch.cat([copies.is_token, is_region], dim=1)
        logits_by_layer = []
        for layer in self.layers:
            states, logits = layer(states, is_token, first_only=layer is self.layers[-1])
            logits_by_layer.append(logits[..., length:])
        logits = torch.stack([logits_by_layer[n] for n in self.attention_layers], dim=1)
        if self.attention != "heads":
            scale = self.head_width**0.5 if self.attention == "printed" else 1
            logits = scale * logits.sum(dim=2, keepdim=True)
        by_slot = masked_softmax(logits, is_region[:, None, None]).mean(dim=2)
        attention = by_slot.new_zeros(*by_slot.shape[:2], preserved.shape[1])
        attention = attention.scatter(2, slots[image_of_copy, None].expand_as(by_slot), by_slot)
        return self.classifier(self.head(states[:, 0]), vocabulary), attention
