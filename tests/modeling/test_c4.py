"""The C4 student against stock Detectron2 and torchvision."""

import pytest
import torch
from detectron2.modeling import ResNet
from helpers import assert_same_values_and_gradients
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torchvision.ops import batched_nms, nms, roi_align

from mmcdet.config import load_config
from mmcdet.modeling.backbones.resnet import resnet_stage
from mmcdet.modeling.ops.roi_align import box_means, roi_pooler
from mmcdet.modeling.ops.sampling import draw_positives_and_negatives, random_keys
from mmcdet.modeling.ops.selection import batch_after_nms, best_after_nms
from mmcdet.modeling.registries import build_backbone
from mmcdet.modeling.roi_heads.box_heads import Res5Head

SMALL = ["MODEL.RESNETS.WIDTH_PER_GROUP", 2, "MODEL.RESNETS.RES2_OUT_CHANNELS", 8]


def random_boxes(count, side):
    """Some are tiny, and some reach outside the image."""
    corners = torch.rand(count, 2) * side * 1.2 - side * 0.2
    return torch.cat([corners, corners + torch.rand(count, 2) ** 3 * side], dim=1)


def with_random_norms(module):
    for name, buffer in module.named_buffers():
        buffer.copy_(torch.rand_like(buffer) + (0.5 if name.endswith(("var", "weight")) else -0.5))
    return module


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 999), st.integers(1, 12), st.integers(1, 12), st.sampled_from([1, 4, 7, 14]))
def test_roi_align_equals_torchvisions(algorithms, seed, height, width, bins):
    torch.manual_seed(seed)
    features = torch.randn(3, 2, height, width, requires_grad=True)
    boxes = random_boxes(27, 16 * width).view(3, 9, 4)
    boxes[0, 0], boxes[1] = torch.tensor([0.0, 0, 16, 16]), 0
    boxes[2, 0] = torch.tensor([-900.0, -70, 1000, 2000])
    stock = roi_align(features, list(boxes), bins, 1 / 16, aligned=True)
    ours = roi_pooler(features, boxes, 16, bins)(features)
    assert_same_values_and_gradients(ours, stock, [features], atol=1e-4, rtol=1e-4)
    if bins == 1:
        assert_close(box_means(features, boxes, 16), stock.flatten(1), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("stride_in_1x1", [True, False])
@pytest.mark.parametrize("at_once", [3, 14])  # part of an image, and two images
def test_fast_head_equals_the_stock_head(stride_in_1x1, at_once, algorithms, monkeypatch):
    monkeypatch.setattr("mmcdet.modeling.roi_heads.box_heads.VALUES_AT_ONCE", at_once * 64 * 49)
    monkeypatch.setattr(
        "mmcdet.modeling.ops.roi_align.MOST_DENSE_WEIGHTS", 100_000
    )  # under 14 x 14
    cfg = load_config(None, [*SMALL, "MODEL.RESNETS.STRIDE_IN_1X1", stride_in_1x1])
    head = Res5Head(blocks=resnet_stage(cfg, 5), in_feature="res4", stride=16, resolution=14)
    res4 = torch.randn(3, 32, 9, 13, requires_grad=True)
    boxes = random_boxes(21, 200).view(3, 7, 4)
    stock = with_random_norms(head).res5(roi_align(res4, list(boxes), 14, 1 / 16, aligned=True))
    ours, _ = head({"res4": res4}, boxes)
    assert head({"res4": res4}, boxes[:, :0])[0].shape == (0, 64)
    inputs = [res4, *head.parameters()]
    assert_same_values_and_gradients(ours, stock.mean(dim=(2, 3)), inputs, atol=1e-4, rtol=1e-4)


def test_folded_backbone_equals_the_stock_one():
    backbone = with_random_norms(build_backbone(load_config(None, SMALL))).double()
    images = torch.randn(2, 3, 50, 70).double()
    trained = [weight for weight in backbone.parameters() if weight.requires_grad]
    stock = ResNet.forward(backbone, images)["res4"]
    assert_same_values_and_gradients(backbone(images)["res4"], stock, trained)


@settings(max_examples=25)
@given(st.integers(0, 999), st.integers(1, 40), st.integers(1, 4))
def test_lazy_nms_equals_the_start_of_full_nms(seed, count, num_classes):
    torch.manual_seed(seed)
    boxes = torch.tensor([0, 0, 9, 9]) + 8 * torch.rand(300, 4)
    scores, classes = torch.rand(300), torch.randint(num_classes, (300,))
    full = batched_nms(boxes, scores, classes, 0.3)
    assert torch.equal(best_after_nms(boxes, scores, 0.3, count, classes), full[:count])


@pytest.mark.parametrize("count", [0, 1, 7, 40, 500])
def test_lazy_nms_breaks_ties_by_place(count):
    apart = torch.tensor([0.0, 0, 1, 1]) + 2 * torch.arange(300)[:, None]
    scores = torch.randint(3, (300,)).float()
    wanted = sorted(range(300), key=lambda row: -scores[row])[:count]
    assert best_after_nms(apart, scores, 0.5, count).tolist() == wanted


@pytest.mark.parametrize("label", [0, 1202, 99_999])
def test_nms_is_as_exact_for_the_last_class_as_for_the_first(label):
    scores, classes = torch.tensor([0.9, 0.8]), torch.full((2,), label)
    for height, kept in ((19.99, [0, 1]), (20.01, [0])):  # an IoU just under a half, and just over
        boxes = torch.tensor([[1000, 0, 1040, 40], [1000, 0, 1040, height]])
        assert best_after_nms(boxes, scores, 0.5, 2, classes).tolist() == kept


@pytest.mark.parametrize("count", [1, 5, 40, 500])
@pytest.mark.parametrize("per_call", [100, 700, 8192])
def test_a_batchs_nms_equals_each_images(count, per_call, monkeypatch):
    monkeypatch.setattr("mmcdet.modeling.ops.selection.BOXES_PER_NMS", per_call)
    spreads = torch.tensor([2, 8, 8, 80, 8])[:, None, None]
    boxes = torch.tensor([0, 0, 9, 9]) + spreads * torch.rand(5, 300, 2).repeat(1, 1, 2)
    scores, allowed = torch.rand(5, 300), torch.rand(5, 300) < 0.8
    allowed[2], boxes[~allowed] = False, torch.nan
    rows, mask = batch_after_nms(boxes, scores, allowed, 0.5, count)
    assert rows.shape == (5, min(count, 300))
    for image in range(5):
        own = allowed[image].nonzero()[:, 0]
        wanted = own[nms(boxes[image, own], scores[image, own], 0.5)][:count]
        assert torch.equal(rows[image, : len(wanted)], wanted)
        assert mask[image].sum() == mask[image, : len(wanted)].sum() == len(wanted)


def test_sampling_is_even_and_keeps_the_positives_share():
    places, seeds = torch.arange(40).expand(4000, -1), torch.arange(4000)
    for positives, negatives, shares in [(10, 20, (0.2, 0.3)), (1, 3, (1, 1)), (0, 16, (0, 0.5))]:
        is_positive = places < positives
        is_negative = ~is_positive & (places < positives + negatives)
        drawn = draw_positives_and_negatives(
            is_positive, is_negative, random_keys(seeds, 40), 8, 0.25
        )
        assert torch.equal(drawn.is_positive, drawn.mask & (drawn.rows < positives))
        wanted = is_positive[0] * shares[0] + is_negative[0] * shares[1]
        found = drawn.rows[drawn.mask].bincount(minlength=40) / len(seeds)
        assert_close(found, wanted.float(), atol=0.03, rtol=0)


def test_a_samples_keys_depend_on_its_seed_alone():
    keys = random_keys(torch.tensor([7, 2**59 + 8]), 70_000)
    assert torch.equal(keys[1:, :9], random_keys(torch.tensor([2**59 + 8]), 9))
    assert len(keys[0].unique()) == 70_000
    others = torch.cat([keys, random_keys(torch.tensor([7]), 70_000, purpose=1)])
    assert_close(others.double().corrcoef(), torch.eye(3).double(), atol=0.02, rtol=0)
