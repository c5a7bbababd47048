"""CLIP's naming of regions, and the predicted IoU."""

import pytest
import torch
import torch.nn.functional as F
from timm.layers import AttentionPool2d
from torch.testing import assert_close

from mmcdet.config import load_config
from mmcdet.data.builtin.ovcoco import NOVEL
from mmcdet.modeling.classifier import TextClassifier
from mmcdet.modeling.detector import Targets
from mmcdet.modeling.roi_heads.box_stage import BoxStage, StageOutputs
from mmcdet.modeling.roi_heads.clip_naming import ClipNamer, attention_pool
from mmcdet.utils.errors import UserError


@pytest.fixture
def pool():
    pool = AttentionPool2d(32, 7, 12, num_heads=4, qkv_separate=True).double().eval()
    for weight in pool.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return pool


def test_the_folded_attention_pool_equals_timms(pool):
    maps = torch.randn(5, 32, 7, 7).double()
    assert_close(attention_pool(pool, maps), pool(maps))


def test_the_blend_equals_a_softmax_for_each_class_by_itself(pool):
    namer = ClipNamer(
        pool=pool,
        reference_names=(),
        attend=False,
        temperature=0.1,
        trained_weight=0.35,
        other_weight=0.65,
    )
    vectors, regions = F.normalize(torch.randn(6, 12)), F.normalize(torch.randn(4, 12))
    namer.set_references(trained=vectors[:2], everyday=vectors[1:4])
    own, asked = torch.rand(4, 4), [0, 3, 4, 5]
    boxes = torch.tensor([[0.0, 0, 8, 32], [9, 9, 41, 41], [0, 0, 64, 64], [0, 0, 300, 99]])
    blended = namer.blend(own, regions, boxes, vectors[asked])
    for column, label in enumerate(asked):
        rivals = [label, *(other for other in range(4) if other != label)]
        clip = (regions @ vectors[rivals].T / 0.1).softmax(dim=1)[:, 0]
        w, trust = (0.35, 1) if label < 2 else (0.65, torch.tensor([0.25, 0.5, 1, 1]))
        assert_close(blended[:, column], own[:, column] ** (1 - w) * clip**w * trust)


def test_no_novel_class_is_a_reference_name():
    assert not set(load_config().MODEL.CLIP_NAMING.REFERENCE_NAMES) & set(NOVEL)


def test_a_box_far_from_any_label_teaches_nothing_about_fit():
    stage = BoxStage(None, TextClassifier(4, 2, 1.0), 4, (1, 1, 1, 1), 0.5, predict_iou=True)
    torch.nn.init.zeros_(stage.regressor[2].weight)
    boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 20], [50, 50, 60, 60]]).expand(2, -1, -1)
    outputs = StageOutputs(torch.randn(2, 3, 2), torch.randn(2, 3, 4))
    truth = boxes[:, :1] * torch.tensor([1, 0])[:, None, None]
    targets = Targets(truth, torch.zeros(2, 1).long(), None, None)
    sums, _ = stage.sums(outputs, boxes, torch.ones(2, 3).bool(), targets, torch.eye(2))
    logits = stage.fit(outputs.box_features[0, :2])[:, 0]
    wanted = F.binary_cross_entropy_with_logits(logits, torch.tensor([1, 0.5]), reduction="sum")
    assert_close((sums["iou"], sums["judged"]), (wanted, torch.tensor(2.0)))


def test_clip_naming_refuses_a_backbone_that_is_not_clips(tiny_trainer):
    with pytest.raises(UserError, match="CLIP_NAMING needs"):
        tiny_trainer(
            "quick/coco_mini_clip.yaml", MODEL__TIMM__NAME="test_resnet", MODEL__TIMM__OPTIONS=[]
        )
