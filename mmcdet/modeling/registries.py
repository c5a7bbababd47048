"""Looking a config's choice up in a registry."""

from typing import Any

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from detectron2.utils.registry import Registry

from mmcdet.utils.errors import UserError


def registered(registry: Registry, key: str, name: str) -> Any:
    if name not in registry:
        raise UserError(f"{key} is {name!r}. Use one of: {', '.join(n for n, _ in registry)}.")
    return registry.get(name)


def build_backbone(cfg: CfgNode) -> Backbone:
    build = registered(BACKBONE_REGISTRY, "MODEL.BACKBONE.NAME", cfg.MODEL.BACKBONE.NAME)
    return build(cfg, ShapeSpec(channels=3))


def shapes_of(names: list[str], shapes: dict[str, ShapeSpec], key: str) -> list[ShapeSpec]:
    if not names or not set(names) <= set(shapes):
        raise UserError(f"{key} is {names}, but the backbone gives {', '.join(shapes)}.")
    return [shapes[name] for name in names]
