"""Looking a config's choice up in a registry."""

from typing import Any

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from detectron2.utils.registry import Registry

from mmcdet.utils.errors import UserError


def registered(registry: Registry, key: str, name: str) -> Any:
    if name not in registry:
        known = ", ".join(own for own, _ in registry)
        advice = f"Use one of: {known}." if known else "Install or import what registers it."
        raise UserError(f"{key} is {name!r}. {advice}")
    return registry.get(name)


def build_backbone(cfg: CfgNode) -> Backbone:
    build = registered(BACKBONE_REGISTRY, "MODEL.BACKBONE.NAME", cfg.MODEL.BACKBONE.NAME)
    try:
        return build(cfg, ShapeSpec(channels=3))
    except (AssertionError, LookupError) as error:  # how Detectron2's own refuse their settings
        raise UserError(
            f"{cfg.MODEL.BACKBONE.NAME} cannot be built: {error!r}. Check MODEL.RESNETS, and that "
            "MODEL.FPN.IN_FEATURES lists some of its OUT_FEATURES."
        ) from error


def shapes_of(names: list[str], shapes: dict[str, ShapeSpec], key: str) -> list[ShapeSpec]:
    if not names or not set(names) <= set(shapes):
        raise UserError(f"{key} is {names}, but the backbone gives {', '.join(shapes)}.")
    return [shapes[name] for name in names]
