"""Vision transformers as backbones, and CLIP beside them."""

import pytest
import timm
import torch
import torch.nn.functional as F
from conftest import DINOV2
from torch.testing import assert_close

from mmcdet.config import load_config
from mmcdet.modeling.backbones.clip_trunk import CLIP_MEAN, CLIP_STD, ClipTrunk
from mmcdet.modeling.backbones.feature_cache import cache_features_on_disk
from mmcdet.modeling.backbones.fused_backbone import FusedBackbone
from mmcdet.modeling.backbones.vit import VitBackbone
from mmcdet.utils.errors import UserError

KINDS = [
    "vit_small_patch14_dinov2",  # a class token with a position
    "vit_small_patch14_reg4_dinov2",  # registers, and no position for them
    "vit_base_patch16_siglip_224",  # no class token
    "vit_base_patch16_clip_224",  # a norm before the blocks
]


def small_vit(name=KINDS[1], **options):
    vit = timm.create_model(name, embed_dim=16, depth=4, num_heads=2, patch_size=8, **options)
    for weight in vit.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return vit.eval()


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("size", [(32, 32), (48, 24)])
def test_the_maps_equal_timms(name, size, monkeypatch):
    # timm smooths positions as it resizes them, which cannot be done for each picture of a batch.
    resize = F.interpolate
    monkeypatch.setattr(F, "interpolate", lambda *a, antialias, **k: resize(*a, **k))
    vit, images = small_vit(name, img_size=32, dynamic_img_size=True), torch.randn(2, 3, *size)
    wanted = vit.forward_intermediates(images, [1, 3], norm=True, intermediates_only=True)
    maps = VitBackbone(vit, [4, 2])(images)
    assert_close([maps["block2"], maps["block4"]], wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("cache_gb", [0, 1])
def test_a_picture_has_the_same_maps_on_any_canvas(cache_gb, tmp_path, monkeypatch):
    monkeypatch.setenv("MMCDET_CACHE", str(tmp_path))
    backbone = VitBackbone(small_vit(img_size=32), [4], cache_gb=cache_gb)
    cache_features_on_disk(backbone)
    wide, tall = torch.randn(1, 3, 21, 40), torch.randn(1, 3, 48, 9)
    together = backbone(torch.cat([F.pad(wide, (0, 0, 0, 27)), F.pad(tall, (0, 31))]))["block4"]
    alone = [
        F.pad(backbone(F.pad(wide, (0, 0, 0, 3)))["block4"], (0, 0, 0, 3)),
        F.pad(backbone(F.pad(tall, (0, 7)))["block4"], (0, 3)),
    ]
    assert_close(together, torch.cat(alone), atol=1e-5, rtol=1e-5)
    assert len(list(tmp_path.rglob("*.features"))) == 2 * cache_gb
    backbone.cache = None
    assert_close(backbone(F.pad(tall, (0, 31)))["block4"], alone[1], atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(("freeze_at", "first"), [(0, 0), (1, 0), (3, 2), (4, 3), (5, 4)])
def test_each_stage_is_a_quarter_of_the_blocks(freeze_at, first):
    vit = VitBackbone(small_vit(KINDS[2]), [4], freeze_at).vit
    assert [block.norm1.weight.requires_grad for block in vit.blocks] == [
        n >= first for n in range(4)
    ]
    assert vit.pos_embed.requires_grad == (freeze_at == 0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"MODEL.TIMM.NAME": "test_resnet", "MODEL.TIMM.OPTIONS": []},
            "no plain vision transformer",
        ),
        ({"MODEL.TIMM.NAME": "vit_tiny_r_s16_p8_224", "MODEL.TIMM.OPTIONS": []}, "no plain"),
        ({"MODEL.TIMM.VIT_BLOCKS": [0, 99]}, "List some of 1 to 12"),
        ({"MODEL.BACKBONE.FREEZE_AT": 4}, "needs FREEZE_AT 5"),
        ({"MODEL.CLIP_NAMING.TIMM.NAME": ""}, "CLIP_NAMING needs"),
        ({"MODEL.CLIP_NAMING.ZOOM": 0}, "ZOOM must be"),
    ],
)
def test_a_wrong_setting_is_named(settings, message, tiny_trainer):
    with pytest.raises(UserError, match=message):
        tiny_trainer(DINOV2, **settings)


@pytest.mark.parametrize("order", ["RGB", "BGR"])
def test_clip_sees_its_own_normalisation_beside_any_backbone(order):
    mean, std = [10.0, 100.0, 200.0], [1.0, 2.0, 3.0]
    cfg = load_config(
        None, ["INPUT.FORMAT", order, "MODEL.PIXEL_MEAN", mean, "MODEL.PIXEL_STD", std]
    )
    resnet = timm.create_model("resnet50_clip", width_factor=0.125, zero_init_last=False).eval()
    rgb = 255 * torch.rand(1, 64, 96, 3)
    clips = ((rgb - torch.tensor(CLIP_MEAN)) / torch.tensor(CLIP_STD)).permute(0, 3, 1, 2)
    wanted = resnet.forward_features(clips)
    ours = ((rgb if order == "RGB" else rgb.flip(3)) - torch.tensor(mean)) / torch.tensor(std)
    maps = ClipTrunk(resnet, cfg).train()(ours.permute(0, 3, 1, 2))
    assert_close(maps["clip"], wanted, atol=1e-3, rtol=1e-3)


def test_frozen_blocks_drop_nothing_in_training():
    backbone, images = VitBackbone(small_vit(drop_path_rate=0.9), [4]), torch.randn(4, 3, 16, 16)
    assert_close(backbone.train()(images), backbone.eval()(images))


def test_a_canvas_of_too_many_patches_is_refused():
    with pytest.raises(UserError, match="Lower the sizes"):
        VitBackbone(small_vit(), [4])(torch.empty(1, 3, 2056, 2048))


def test_the_pyramids_maps_have_the_strides_that_it_states():
    pyramid = FusedBackbone(VitBackbone(small_vit(), [2, 4]), 32, 1, 2, finer_level=True)
    maps = pyramid(torch.randn(1, 3, 64, 96))
    shapes = pyramid.output_shape()
    assert sorted(shape.stride for shape in shapes.values()) == [4, 8, 8, 8, 16, 32]
    for name, shape in shapes.items():
        assert maps[name].shape == (1, shape.channels, 64 // shape.stride, 96 // shape.stride)
